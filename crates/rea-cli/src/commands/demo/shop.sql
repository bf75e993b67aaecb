BEGIN;
CREATE TABLE brand (id INTEGER PRIMARY KEY, name TEXT NOT NULL, city TEXT NOT NULL);
CREATE TABLE product (
    id INTEGER PRIMARY KEY,
    brand_id INTEGER NOT NULL REFERENCES brand,
    name TEXT NOT NULL,
    price NUMERIC NOT NULL,
    stock INTEGER NOT NULL
);
CREATE TABLE tag (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE product_tag (
    product_id INTEGER NOT NULL REFERENCES product,
    tag_id INTEGER NOT NULL REFERENCES tag,
    PRIMARY KEY (product_id, tag_id)
);
CREATE TABLE review (
    id INTEGER PRIMARY KEY,
    product_id INTEGER NOT NULL REFERENCES product,
    stars INTEGER NOT NULL,
    text TEXT NOT NULL
);
CREATE TABLE remark (stars INTEGER NOT NULL, text TEXT NOT NULL);
CREATE INDEX product_brand ON product (brand_id);
CREATE INDEX product_tag_tag ON product_tag (tag_id);
CREATE INDEX review_product ON review (product_id);

INSERT INTO brand (name, city) VALUES
    ('Café Lumière', 'Montréal'), ('山间茶舍', '杭州'), ('Nordlys Kjøkken', 'Tromsø'),
    ('Copper Kettle', 'Leeds'), ('Große Mühle', 'München'), ('Grão Fino', 'São Paulo');
INSERT INTO tag (name) VALUES ('gift'), ('handmade'), ('organic'), ('travel'), ('bestseller');
INSERT INTO remark VALUES
    (5, 'Better than I hoped'), (4, 'Arrived quickly, well packed'), (2, 'Smaller than it looks'),
    (5, '质量很好，送货很快'), (4, 'Très bon rapport qualité-prix'), (3, 'Does the job');

WITH goods (name, price) AS (VALUES
    ('Espresso beans', 14), ('Green tea 龙井绿茶', 22), ('Oolong tea 乌龙茶', 18), ('Cast iron teapot', 48),
    ('Pour-over kettle', 39), ('Hand grinder', 65), ('Crème brûlée dishes', 16), ('Porcelain cup 白瓷茶杯', 9),
    ('Milk frother', 27), ('Cold brew bottle', 21), ('Matcha whisk 茶筅', 12), ('Dark chocolate', 5)
)
INSERT INTO product (brand_id, name, price, stock)
    SELECT brand.id, goods.name, goods.price + brand.id - 0.5, 40 FROM goods, brand;
INSERT INTO product_tag SELECT product.id, tag.id FROM product, tag WHERE (product.id + tag.id) % 4 = 0;
COMMIT;
