//! The query syntax, as far as each engine has it.

use serde_json::json;

use super::Setup;
use crate::support::*;

const SHOP: &str = r#"
    CREATE TABLE album (id INTEGER PRIMARY KEY, title TEXT, price DECIMAL, live BOOLEAN, released DATE);
    CREATE TABLE track (id INTEGER PRIMARY KEY, name TEXT, seconds INTEGER, album_id INTEGER REFERENCES album);
    INSERT INTO album VALUES
        (1, 'Let There Be Rock', 9.99, 0, '1977-03-21'), (2, 'Rock in Río', 15, 1, '2002-03-31'),
        (3, 'Re:Zero AC/DC (live) [x] ~y^ && z', 5, 1, '2002-04-01'), (4, '北京大学的图书馆', NULL, 0, NULL);
    INSERT INTO track VALUES (1, 'Overdose', 100, 1), (2, 'Whole Lotta Rosie', 300, 1), (3, 'Rosie', 200, 2);"#;
const DEFINITION: &str = "[index.main]\ntable = 'album'\n[index.main.many.tracks]\ntable = 'track'\nfields = ['name', 'seconds']";

const EVERYWHERE: [(&str, &str); 23] = [
    ("", "1 2 3 4"),
    ("*", "1 2 3 4"),
    ("&", ""),
    ("ROCK", "1 2"),
    ("rock & overdose", "1"),
    ("rio", "2"),
    ("overd*", "1"),
    ("\"lotta rosie\"", "1"),
    ("\"rosie lotta\"", ""),
    ("图书馆", "4"),
    ("title:rosie", ""),
    ("Tracks.Name:rosie", "1 2"),
    ("tracks:overdose", "1"),
    ("price:9.99", "1"),
    ("price:*", "1 2 3"),
    ("price:[5 TO 9.99]", "1 3"),
    ("price:{5 TO *}", "1 2"),
    ("tracks.seconds:[150 TO 250]", "2"),
    ("rock -live:true", "1"),
    ("price:<6 OR price:>=15", "2 3"),
    ("live:x\\\"\\", ""),
    ("Re:Zero", "3"),
    ("AC/DC [x] ~y^ && \"z", "3"),
];

const BEYOND_MEILISEARCH: [(&str, &str); 7] = [
    ("overdose OR rio", "1 2"),
    ("-rock", "3 4"),
    ("title:rock tracks:lotta", "1"),
    ("title:(let OR dc)", "1 3"),
    ("released:[2002 TO 2002-03]", "2"),
    ("released:>2002-03-31", "3"),
    ("released:<1977-03-21T10:00:00Z", "1"),
];

on_each!(shared queries_find_what_the_embedded_index_would: opensearch, opensearch2, meilisearch);
fn queries_find_what_the_embedded_index_would(server: &Server) {
    let setup = Setup::new(server, SHOP, DEFINITION);
    let (_running, index) = (setup.start(), setup.index());
    for (query, ids) in EVERYWHERE {
        assert_eq!(setup.found(query), ids, "{query}");
    }
    for (query, ids) in BEYOND_MEILISEARCH {
        if setup.engine.is_meilisearch {
            setup.refuses(&["search", index, query], 2, &["Meilisearch"]);
        } else {
            assert_eq!(setup.found(query), ids, "{query}");
        }
    }
    setup.refuses(&["search", index, "titel:rock"], 2, &["`titel`", "`title`"]);
    setup.refuses(&["search", index, "price:[a TO b]"], 2, &["range"]);

    let page = |offset| setup.api(&format!("indexes/{index}/search?q=*&limit=3&offset={offset}")).1;
    let pages = [page(0), page(3)];
    let hits = pages.iter().flat_map(|page| page["hits"].as_array().unwrap());
    let mut ids: Vec<_> = hits.map(|hit| hit["id"].as_str().unwrap()).collect();
    ids.sort();
    assert_eq!((ids, &pages[1]["total"]), (vec!["1", "2", "3", "4"], &json!(4)));
    let hit = &pages[0]["hits"][0];
    assert_eq!(hit["doc"], setup.documents()[hit["id"].as_str().unwrap()]);
}

on_each!(shared fields_of_type_nested_are_found: opensearch, opensearch2);
fn fields_of_type_nested_are_found(server: &Server) {
    let setup = Setup::new(server, SHOP, DEFINITION);
    // Left to the engine, the price's type would depend on which document arrives first.
    let properties = json!({ "tracks": { "type": "nested" }, "price": { "type": "double" } });
    let mapping = json!({ "mappings": { "properties": properties } });
    setup.map(DEFINITION, &mapping);
    assert_eq!(setup.synced().as_object().unwrap().len(), 4);
    assert_eq!(setup.found("rock overdose"), "1");
    assert_eq!(setup.found("tracks.seconds:[150 TO 250]"), "2");
    setup.refuses(&["search", setup.index(), "*", "--offset", "10000"], 2, &["10000"]);
}
