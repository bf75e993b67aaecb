//! When a document is read, from where, and over what kind of connection.

use serde_json::json;

use super::cluster::Cluster;
use super::on_both;
use crate::sources::MUSIC;
use crate::support::*;

#[track_caller]
fn is_held_back(site: &Site) {
    assert_eq!(site.rea(&["wait", "--timeout", "1"]).code, 1);
    assert_eq!(site.dump("main")["1"]["title"], "First");
}

fn a_commit_that_waits_for_a_standby_is_read_only_once_it_is_visible(server: &Server) {
    let cluster =
        Cluster::new(server, "synchronous_standby_names = 'absent'\nsynchronous_commit = local");
    let (database, url) = (cluster.database(), cluster.database().url.clone());
    let site = database.site(MUSIC, ALBUMS);
    let running = site.start();
    let writer = std::thread::spawn(move || {
        Database::open(&url).sql("SET synchronous_commit = on; UPDATE album SET title = 'Late'")
    });
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually(|| database.value(&format!("SELECT count(*) {waiting}")) == "1");
    is_held_back(&site);
    // The commit is behind the saved position by now.
    drop(running);
    let _running = site.spawn(&[]);
    is_held_back(&site);

    assert_eq!(
        database.after(&site, &format!("SELECT pg_cancel_backend(pid) {waiting}"))["1"]["title"],
        "Late"
    );
    writer.join().unwrap();
}
on_both!(a_commit_that_waits_for_a_standby_is_read_only_once_it_is_visible);

fn documents_come_from_the_replica_once_it_has_the_commit(server: &Server) {
    let primary = Cluster::new(server, "");
    let (database, replica) = (primary.database(), primary.replica(server));
    let reading_from = |url: &str| format!("read_url = '{url}'\n{ALBUMS}");
    let site = database.site(MUSIC, &reading_from(&replica.database().url));
    let running = site.start();
    replica.database().sql("SELECT pg_wal_replay_pause()");
    eventually(|| replica.database().value("SELECT pg_get_wal_replay_pause_state()") == "paused");
    database.sql("UPDATE album SET title = 'Late'; INSERT INTO album VALUES (3, 'New', 0, 1)");
    is_held_back(&site);
    replica.database().sql("SELECT pg_wal_replay_resume()");
    site.wait();
    assert_eq!(
        [&site.dump("main")["1"]["title"], &site.dump("main")["3"]["title"]],
        ["Late", "New"]
    );

    // From here on it has a history of its own.
    replica.run("pg_ctl", &["-D", "db", "promote"]);
    database.sql("INSERT INTO album VALUES (4, 'Unseen', 0, 1)");
    eventually(|| site.status()["last_error"].to_string().contains("no streaming replica"));
    drop(running);
    site.write("rea.toml", database.config(&database.url, &reading_from(&server.url)));
    site.refuses(&["check"], 1, &["no streaming replica"]);
    site.write("rea.toml", database.config(&database.url, ALBUMS));
    assert_eq!(site.synced()["4"]["title"], "Unseen");

    // After a failover, the index follows the new primary.
    site.write("rea.toml", database.config(&replica.database().url, ALBUMS));
    assert_eq!(Vec::from_iter(site.synced().as_object().unwrap().keys()), ["1", "2", "3"]);
}
on_both!(documents_come_from_the_replica_once_it_has_the_commit);

fn tls_passwords_and_sockets_work_for_queries_and_for_the_stream(server: &Server) {
    let (cluster, certificates) = (Cluster::new(server, ""), Certificates::new("127.0.0.1"));
    let database = cluster.database();
    let site = database.site(MUSIC, ALBUMS);
    let configure = |url: &str| site.write("rea.toml", database.config(url, ALBUMS));
    configure(&format!("{}?sslmode=require", database.url));
    site.refuses(&["check"], 1, &["TLS", "sslmode"]);

    database.sql("ALTER ROLE rea PASSWORD 'p@ss/#word'; SET password_encryption = md5; CREATE USER old SUPERUSER PASSWORD 'old'");
    cluster.write("server.crt", &certificates.server);
    cluster.write("server.key", &certificates.server_key);
    cluster.write("pg_hba.conf", "hostssl all all 127.0.0.1/32 md5\nlocal all all password");
    cluster.start("ssl = on");
    site.write("ca.pem", &certificates.authority);
    site.write("other.pem", Certificates::new("127.0.0.1").authority);
    let url = |user: &str, host: &str, query: &str| {
        format!("postgres://{user}@{host}:{}/postgres?{query}", cluster.port)
    };
    let socket = format!("socket={}", cluster.folder.path().display());
    for good in [
        url("rea:${SECRET}", "127.0.0.1", "sslrootcert=ca.pem"),
        url("old:old", "localhost", "sslmode=verify-ca&sslrootcert=ca.pem"),
        url("old:old", "localhost", ""),
        url("old:old", "localhost", &socket),
    ] {
        configure(&good);
        let ran = site.command(&["run", "--once"]).env("SECRET", "p@ss/#word").output().unwrap();
        assert!(ran.status.success(), "{good}: {ran:?}");
    }
    for (host, query) in [
        ("localhost", "sslrootcert=ca.pem"),
        ("127.0.0.1", "sslrootcert=other.pem"),
        ("127.0.0.1", "sslmode=verify-full"),
    ] {
        configure(&url("old:old", host, query));
        site.refuses(&["run", "--once"], 1, &["certificate"]);
    }
}
on_both!(tls_passwords_and_sockets_work_for_queries_and_for_the_stream);

fn its_own_types_have_json_forms_whatever_the_databases_settings(server: &Server) {
    let forms = [
        ("INT[]", "'[0:1][1:2]={{1,NULL},{3,4}}'", "[[1,null],[3,4]]"),
        (
            "TEXT[]",
            r#"ARRAY['a,b', 'NULL', NULL, '', '"\{}']"#,
            r#"["a,b","NULL",null,"","\"\\{}"]"#,
        ),
        ("BYTEA[]", r"ARRAY['\x00ff'::bytea]", r#"["AP8="]"#),
        (
            "TIMESTAMPTZ[]",
            "'{2021-03-04 05:06:07+08,infinity}'",
            r#"["2021-03-03T21:06:07Z",null]"#,
        ),
        ("DATE[]", "'{0044-03-15 BC,12345-01-02}'", r#"["-000043-03-15","+012345-01-02"]"#),
        ("NUMERIC[]", "'{NaN,-Infinity,0.10}'", "[null,null,0.10]"),
        ("FLOAT8[]", "'{NaN,Infinity,1}'", "[null,null,1.0]"),
        ("positive[]", "'{7}'", "[7]"),
        ("JSON", r#"E'{"a":\n 1.10, "b": "x \\" y\\\\" }'"#, r#"{"a":1.10,"b":"x \" y\\"}"#),
        ("MONEY", "1234.5", "1234.50"),
        ("INTERVAL", "'1 day 2 hours'", r#""P1DT2H""#),
        ("INT4RANGE", "'[1,5]'", r#""[1,6)""#),
    ];
    let database = Database::create(server);
    database.sql(&format!(
        "ALTER DATABASE {0} SET DateStyle = German; ALTER DATABASE {0} SET TimeZone = 'Asia/Tokyo';
         ALTER DATABASE {0} SET bytea_output = escape; CREATE DOMAIN positive INT CHECK (VALUE > 0)",
        database.name
    ));
    let list =
        |item: &dyn Fn(usize) -> String| Vec::from_iter((0..forms.len()).map(item)).join(",");
    let (columns, values) =
        (list(&|n| format!("c{n} {}", forms[n].0)), list(&|n| forms[n].1.into()));
    let site = database.site(
        &format!("CREATE TABLE item (id INT PRIMARY KEY, {columns}); INSERT INTO item VALUES (1, {values})"),
        "[index.main]\ntable = 'item'",
    );
    site.synced();
    assert_eq!(
        site.dump_text("main")["1"],
        format!(r#"{{"id":1,{}}}"#, list(&|n| format!(r#""c{n}":{}"#, forms[n].2)))
    );
}
on_both!(its_own_types_have_json_forms_whatever_the_databases_settings);

fn a_row_that_fails_its_sql_is_parked_alone_and_keeps_its_document(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE item (id INT PRIMARY KEY, n INT); INSERT INTO item SELECT i, 1 FROM generate_series(1, 50) i",
        "[index.main]\ntable = 'item'\nfields = ['n']\nwhere = '10 / n > 0'",
    );
    let _running = site.start();
    database.sql("UPDATE item SET n = CASE id WHEN 7 THEN 0 ELSE 2 END");
    let waited = site.rea(&["wait"]);
    assert!(
        waited.code == 3 && waited.out.contains("\"7\" is parked: division by zero"),
        "{waited:?}"
    );
    assert_eq!((site.search("main", "n:2").0, &site.dump("main")["7"]), (49, &json!({"n": 1})));
    assert_eq!(database.after(&site, "UPDATE item SET n = 3 WHERE id = 7")["7"]["n"], 3);
}
on_both!(a_row_that_fails_its_sql_is_parked_alone_and_keeps_its_document);

fn a_value_that_a_function_takes_for_a_name_parks_only_its_row(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE TABLE item (id INT PRIMARY KEY, lang TEXT); INSERT INTO item VALUES (1, 'english'), (2, 'klingon')",
        "[index.main]\ntable = 'item'\nfields = []\ncomputed = { v = \"to_tsvector(lang::regconfig, 'cats')\" }",
    );
    let ran = site.rea(&["run", "--once"]);
    assert!(ran.code == 3 && ran.out.contains("klingon"), "{ran:?}");
    assert_eq!(site.dump("main"), json!({"1": {"v": "'cat':1"}}));

    let _running = site.spawn(&[]);
    assert_eq!(site.rea(&["wait"]).code, 3);
    assert_eq!(database.after(&site, "TRUNCATE item"), json!({}));
}
on_both!(a_value_that_a_function_takes_for_a_name_parks_only_its_row);

fn functions_count_only_if_steady_and_a_replaced_one_is_noticed(server: &Server) {
    let database = Database::create(server);
    let twice =
        |n| format!("CREATE OR REPLACE FUNCTION twice(n INT) RETURNS INT IMMUTABLE RETURN n * {n}");
    let index =
        |sql| format!("[index.main]\ntable = 'item'\nfields = []\ncomputed = {{ v = \"{sql}\" }}");
    let site = database.site(
        &format!(
            "CREATE TABLE item (id INT PRIMARY KEY, day DATE); INSERT INTO item VALUES (1, '2021-03-04');
             CREATE FUNCTION fresh(item) RETURNS FLOAT8 RETURN random(); {}",
            twice(2)
        ),
        &index("concat(twice(item.id), ' now playing ', age(day, '2021-03-01'))"),
    );
    let _running = site.start();
    assert_eq!(site.dump("main")["1"]["v"], "2 now playing P3D");
    assert_eq!(database.after(&site, &twice(3))["1"]["v"], "3 now playing P3D");
    for sql in ["'now()'::timestamp", "'10:00 today'::timestamp", "item.fresh", "xmax", "age(day)"]
    {
        site.write("rea.toml", database.config(&database.url, &index(sql)));
        site.refuses(&["check"], 2, &["could change"]);
    }
}
on_both!(functions_count_only_if_steady_and_a_replaced_one_is_noticed);

fn an_extensions_type_is_compared_by_its_own_operators(server: &Server) {
    let database = Database::create(server);
    let site = database.site(
        "CREATE SCHEMA aside; CREATE EXTENSION citext SCHEMA aside; CREATE TABLE tag (name aside.citext PRIMARY KEY);
         CREATE TABLE post (id INT PRIMARY KEY, tag aside.citext REFERENCES tag); INSERT INTO tag VALUES ('Bob')",
        "[index.main]\ntable = 'tag'\nfields = []\nmany.posts = { table = 'post', fields = ['id'] }",
    );
    let _running = site.start();
    assert_eq!(
        database.after(&site, "INSERT INTO post VALUES (1, 'bob')"),
        json!({"Bob": {"posts": [{"id": 1}]}})
    );
}
on_both!(an_extensions_type_is_compared_by_its_own_operators);

fn other_encodings_are_read_and_a_byte_with_no_meaning_stops_nothing(server: &Server) {
    let cluster = Cluster::new(server, "");
    cluster.database().sql("CREATE DATABASE old ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0");
    let database = Database::open(&format!("postgres://rea@127.0.0.1:{}/old", cluster.port));
    let site = database.site(
        "CREATE TABLE item (id TEXT PRIMARY KEY, n INT, junk TEXT)",
        "[index.main]\ntable = 'item'\nfields = ['n']",
    );
    let _running = site.start();
    assert_eq!(
        database.after(&site, "INSERT INTO item VALUES ('café €', 1)"),
        json!({"café €": {"n": 1}})
    );
    assert_eq!(
        database.after(&site, r"UPDATE item SET n = 2, junk = E'\x81'"),
        json!({"café €": {"n": 2}})
    );
}
on_both!(other_encodings_are_read_and_a_byte_with_no_meaning_stops_nothing);
