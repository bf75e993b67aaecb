BEGIN IMMEDIATE;
UPDATE product SET stock = iif(stock > 1, stock - 1, 40)
    WHERE id IN (SELECT id FROM product ORDER BY random() LIMIT 12);
UPDATE product SET price = max(1.5, price + random() % 2)
    WHERE id IN (SELECT id FROM product ORDER BY random() LIMIT 4);
INSERT INTO review (product_id, stars, text)
    SELECT product.id, stars, text FROM product, remark ORDER BY random() LIMIT 1;
DELETE FROM review WHERE id <= (SELECT max(id) FROM review) - 120;
COMMIT;
