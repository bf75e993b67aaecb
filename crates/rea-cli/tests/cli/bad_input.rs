//! Each mistake gets one message that names the fix, and harms nothing.

use crate::support::*;

const MORE_TABLES: &str = "
    CREATE TABLE keyless (album_id REFERENCES album);
    CREATE VIEW recent AS SELECT * FROM album;
    CREATE TABLE duet (id INTEGER PRIMARY KEY, lead REFERENCES artist, backing REFERENCES artist);
";

#[test]
fn a_wrong_definition_points_at_its_line() {
    let site = Site::new(&format!("{MUSIC}{MORE_TABLES}"), ALBUMS);
    let before = site.synced();
    let cases: &[(&str, &[&str])] = &[
        ("tabel = 'album'", &["rea.toml:5:", "unknown setting `tabel`", "did you mean `table`"]),
        ("fields = []", &["rea.toml:4:", "needs a line such as table ="]),
        ("table = album", &["rea.toml:5:", "not valid TOML"]),
        ("table = 'albums'", &["rea.toml:5:", "no table `albums`", "did you mean `album`"]),
        ("table = 'keyless'", &["no primary key", "give it one"]),
        ("table = 'recent'", &["is a view"]),
        ("table = 'album'\nsource = 'bd'", &["rea.toml:6:", "no source `bd`"]),
        ("table = 'album'\nfields = 'title'", &["rea.toml:6:", "must be a list"]),
        (
            "table = 'album'\nfields = [\n'titel']",
            &["rea.toml:7:", "no column `titel`", "did you mean `title`"],
        ),
        ("table = 'album'\ncomputed = { title = '1' }", &["two fields named `title`"]),
        ("table = 'album'\ncomputed = { _rea = '1' }", &["reserved"]),
        (
            "table = 'album'\ncomputed = { n = 'upper(titel)' }",
            &["rea.toml:6:", "did you mean `title`"],
        ),
        ("table = 'album'\ncomputed = { n = 'count(*)' }", &["rea.toml:6:", "aggregate"]),
        (
            "table = 'album'\ncomputed = { n = 'random()' }",
            &["could change while the row does not"],
        ),
        ("table = 'album'\ncomputed = { n = 'now()' }", &["rea.toml:6:", "now"]),
        ("table = 'album'\nwhere = \"title > date('now', '-1 day')\"", &["could change"]),
        ("table = 'album'\nwhere = 'title > CURRENT_DATE'", &["could change"]),
        ("table = 'album'\nwhere = \"id > 0 OR id < strftime('%s')\"", &["could change"]),
        ("table = 'album'\nwhere = 'id IN (SELECT album_id FROM track)'", &["could change"]),
        ("table = 'album'\nwhere = 'title = \"First\"'", &["single quotes"]),
        ("table = 'album'\nwhere = '1); DROP TABLE track; SELECT (1'", &["unmatched"]),
        ("table = 'album'\nwhere = ''", &["one SQL expression"]),
        (
            "table = 'album'\nmany.t = { table = 'track', order_by = 'nmae' }",
            &["`order_by`", "did you mean `name`"],
        ),
        ("table = 'album'\nmany.a = { table = 'artist' }", &["write `one`"]),
        ("table = 'album'\nmany.k = { table = 'keyless' }", &["no primary key"]),
        ("table = 'track'\none.a = { table = 'artist' }", &["no foreign key joins", "add on ="]),
        (
            "table = 'duet'\none.a = { table = 'artist' }",
            &[r#"on = { "lead" = "id" } or on = { "backing" = "id" }"#],
        ),
        ("table = 'album'\n[[index.main.many.tracks]]\ntable = 'track'", &["single brackets"]),
        ("table = 'album'\n[index.main.many]\ntable = 'track'", &["[index.main.many.NAME]"]),
        ("table = 'album'\n[index.'../up']\ntable = 'track'", &["cannot be a name"]),
    ];
    for (definition, words) in cases {
        site.configure(&format!("[index.main]\n{definition}"));
        for command in [&["check"][..], &["setup", "--yes"], &["run", "--once"]] {
            site.refuses(command, 2, words);
        }
    }
    site.configure(ALBUMS);
    assert_eq!(site.synced(), before);
}

#[test]
fn a_wrong_setting_is_named_and_its_secret_is_not() {
    let site = Site::empty();
    site.refuses(&["run"], 2, &["rea.toml", "rea init"]);
    let cases: &[(&str, &[&str])] = &[
        ("", &["no source is defined"]),
        ("lisen = 'x'", &["rea.toml:1:", "did you mean `listen`"]),
        ("[source.db]\nurl = 'oracle://me:hunter2@db/shop'", &["rea.toml:2:", "`sqlite:`"]),
        ("[source.db]\nurl = 'postgres://me:hunter2@db/shop", &["rea.toml:2:", "not valid TOML"]),
        ("[source.db]\nurl = 'sqlite:${REA_TEST_UNSET}'", &["REA_TEST_UNSET is not set"]),
        ("listen = '7878'\n[source.db]\nurl = 'sqlite:a'", &["127.0.0.1:7878"]),
        ("listen = '0.0.0.0:7878'\n[source.db]\nurl = 'sqlite:a'", &["behind_tls_proxy"]),
    ];
    for (settings, words) in cases {
        site.write("rea.toml", format!("{settings}\n[index.main]\ntable = 't'"));
        site.refuses(&["check"], 2, words);
        assert!(!format!("{:?}", site.rea(&["check"])).contains("hunter2"));
    }
}

#[test]
fn a_misplaced_url_is_quoted_without_its_password() {
    let site = Site::new(MUSIC, ALBUMS);
    for (url, quoted) in [
        ("postgres://me:hunter2@db/shop", "postgres://me:***@db/shop"),
        ("extra://me:a@/:hunter2@db", "extra://me:***@db"),
        ("me:hunter2@db", "me:***@db"),
        ("mysql://db/shop?Password=a@hunter2", "mysql://db/shop?Password=***"),
        ("mysql://me@db:3306/shop", "mysql://me@db:3306/shop"),
    ] {
        let timeout = format!("--timeout={url}");
        for command in [
            &["init", "--table", "t", "postgres://me:hunter2@db/shop", url][..],
            &["run", url],
            &[url],
            &["wait", &timeout],
            &["changes", url],
        ] {
            site.refuses(command, 2, &[quoted]);
            assert!(!format!("{:?}", site.rea(command)).contains("hunter2"), "{command:?}");
        }
    }
    assert!(site.ok(&["run", "--help"]).out.contains("--once"));
}

#[test]
fn a_file_saved_on_windows_reads_the_same_and_paths_are_relative_to_it() {
    let site = Site::new(MUSIC, ALBUMS);
    let clean = site.ok(&["check"]).out;
    let text = site
        .read("rea.toml")
        .replace("[index.main]", "[index.main]\nsource = 'DB'")
        .replace("app.db", "../${REA_TEST_NAME}.db")
        .replace('\n', "\r\n\r\n");
    std::fs::create_dir(site.path("etc")).unwrap();
    site.write("etc/rea.toml", format!("\u{feff}{text}"));
    let ran = site
        .command(&["--config", "etc/rea.toml", "check"])
        .env("REA_TEST_NAME", "app")
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(ran.stdout).unwrap(), clean);
}

#[test]
fn a_missing_or_foreign_database_is_not_created_or_touched() {
    let site = Site::empty();
    site.refuses(&["init", "sqlite:app.db", "--table", "t"], 1, &["no database file app.db"]);
    site.configure(ALBUMS);
    for command in [&["check"][..], &["setup", "--yes"], &["teardown", "--yes"], &["run"]] {
        site.refuses(command, 1, &["no database file app.db", "correct the path"]);
    }
    assert!(!site.path("app.db").exists());
    site.write(
        "app.db",
        "id,name\n1,a spreadsheet that is long enough to have a header\n".repeat(9),
    );
    site.refuses(&["run"], 1, &["not a SQLite database"]);
}

#[test]
fn a_locked_database_is_named_and_waited_out() {
    let site = Site::bare(MUSIC, ALBUMS);
    site.ok(&["setup", "--yes", "--keep-journal-mode"]);
    let _running = site.start();
    let holder = site.connect();
    holder.execute_batch("BEGIN EXCLUSIVE; UPDATE album SET title = 'Late'").unwrap();
    site.refuses(&["check"], 1, &["locked by another process", "try again"]);
    eventually(|| site.status()["state"] == "retrying");
    holder.execute_batch("COMMIT").unwrap();
    assert_eq!(site.after("")["1"]["title"], "Late");
}

#[test]
fn a_second_run_or_a_busy_port_is_refused_and_the_first_goes_on() {
    let site = Site::new(MUSIC, ALBUMS);
    let _running = site.start();
    site.refuses(&["run"], 1, &["data_dir", "in use by another `rea run`"]);
    let address = site.read("rea-data/address");
    site.write(
        "other.toml",
        format!(
            "data_dir = 'other'\n{}",
            site.read("rea.toml").replace("127.0.0.1:0", address.trim())
        ),
    );
    site.refuses(&["run", "--config", "other.toml"], 1, &["port", "in use", "`listen`"]);
    site.refuses(&["status", "--config", "other.toml"], 1, &["another data_dir"]);
    assert_eq!(site.after("UPDATE album SET title = 'On'")["1"]["title"], "On");
}

#[test]
fn wrong_requests_say_what_to_do() {
    let site = Site::new(MUSIC, ALBUMS);
    site.refuses(&["search", "main", "x"], 1, &["not been built", "rea run"]);
    site.synced();
    site.refuses(&["dump", "mian"], 2, &["did you mean `main`"]);
    site.refuses(&["wait", "mian"], 2, &["did you mean `main`"]);
    site.refuses(&["search", "main", "titel:first"], 2, &["title"]);
    site.refuses(&["wait", "--timeout", "soon"], 2, &["seconds"]);
    site.refuses(&["status"], 1, &["not running", "rea run"]);
    assert_eq!(site.search("main", "-first").1, ["2"]);
}
