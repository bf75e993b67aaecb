//! Rights, settings, and what `setup` and `teardown` do to a database.

use super::cluster::Cluster;
use super::on_both;
use crate::sources::{MUSIC, tracks};
use crate::support::*;

const ALL_THAT_SETUP_TOUCHES: &str = "
    SELECT concat(relname, relreplident) FROM pg_class WHERE relnamespace = 'public'::regnamespace
    UNION SELECT concat(indexrelid, indisreplident) FROM pg_index UNION SELECT pubname FROM pg_publication
    UNION SELECT slot_name FROM pg_replication_slots WHERE database = current_database() ORDER BY 1";

fn teardown_undoes_all_of_setup_and_the_printed_script_is_the_whole_of_it(server: &Server) {
    let database = Database::create(server);
    let identities = "ALTER TABLE artist REPLICA IDENTITY FULL; ALTER TABLE album REPLICA IDENTITY USING INDEX album_pkey";
    let site = database.bare_site(&format!("{MUSIC} {identities}"), ALBUMS);
    let before = database.rows(ALL_THAT_SETUP_TOUCHES);
    site.refuses(&["run"], 1, &["not set up", "rea setup"]);
    let script = site.ok(&["setup", "--print"]).out;
    assert_eq!(database.rows(ALL_THAT_SETUP_TOUCHES), before);
    script.split_inclusive("COMMIT;").for_each(|part| database.sql(part));
    assert_eq!(site.ok(&["setup", "--print"]).out, "");

    let running = site.start();
    site.refuses(&["teardown", "--yes"], 1, &["stop the `rea run`"]);
    assert_eq!(running.terminate(), Some(0));
    eventually(|| site.rea(&["teardown", "--yes"]).code == 0);
    assert_eq!(database.rows(ALL_THAT_SETUP_TOUCHES), before);
}
on_both!(teardown_undoes_all_of_setup_and_the_printed_script_is_the_whole_of_it);

fn each_statement_that_check_names_fixes_its_problem(server: &Server) {
    let cluster =
        Cluster::new(server, "wal_level = replica\nmax_replication_slots = 0\nmax_wal_senders = 0");
    let database = cluster.database();
    let owner = database.bare_site(
        &format!(
            "{MUSIC} CREATE USER reader; REVOKE USAGE ON SCHEMA public FROM PUBLIC;
             ALTER TABLE album ENABLE ROW LEVEL SECURITY; ALTER TABLE track SET UNLOGGED"
        ),
        &ALBUMS.replace("table = \"", "table = \"public."),
    );
    let site = Site::empty();
    site.write("rea.toml", owner.read("rea.toml").replace("rea@", "reader@"));
    let checked = site.rea(&["check"]);
    assert!(checked.code == 1 && checked.out.contains("max_slot_wal_keep_size"), "{checked:#?}");
    let fixes = checked.err.split("; run: ").skip(1).map(|rest| rest.split_once(';').unwrap().0);
    fixes.for_each(|fix| database.sql(fix));
    database.disconnect();
    cluster.start("");
    site.refuses(&["check"], 1, &["rea setup"]);
    site.refuses(&["setup", "--yes"], 1, &["--print", "owner"]);
    owner.ok(&["setup", "--yes"]);
    let _running = site.start();
    assert_eq!(tracks(&database.after(&site, "DELETE FROM track WHERE id = 1")["1"]), ["two"]);

    // Rows that a policy hides are never taken for deleted.
    database.sql("ALTER ROLE reader NOBYPASSRLS; UPDATE album SET title = 'Hidden'");
    eventually(|| site.status()["last_error"].to_string().contains("row-level security"));
    assert_eq!(site.dump("main")["1"]["title"], "First");
}
on_both!(each_statement_that_check_names_fixes_its_problem);

fn nothing_runs_on_an_identity_or_a_publication_that_hides_changes(server: &Server) {
    let database = Database::create(server);
    let site = database.site(MUSIC, ALBUMS);
    let (_running, name) = (site.start(), format!("rea_{}", database.name));
    let harms = [
        "ALTER TABLE track REPLICA IDENTITY DEFAULT".into(),
        format!("ALTER PUBLICATION {name} SET (publish = 'insert')"),
        format!("ALTER PUBLICATION {name} SET TABLE artist, album, track WHERE (id > 9)"),
        format!("DROP PUBLICATION {name}"),
    ];
    for (harm, (from, to)) in harms.iter().zip([(1, 2), (2, 1), (1, 2), (2, 1)]) {
        database.sql(harm);
        database.sql(&format!("UPDATE track SET album_id = {to}"));
        site.refuses(&["wait"], 1, &["rea setup"]);
        site.ok(&["setup", "--yes"]);
        site.wait();
        let albums = site.dump("main");
        assert_eq!([from, to].map(|id| tracks(&albums[id.to_string()]).len()), [0, 3], "{harm}");
    }
}
on_both!(nothing_runs_on_an_identity_or_a_publication_that_hides_changes);

fn setup_never_makes_the_applications_updates_fail(server: &Server) {
    let database = Database::create(server);
    let generated = if server.name == "postgres18" { "VIRTUAL" } else { "STORED" };
    let site = database.site(
        &format!(
            "{MUSIC} CREATE PUBLICATION narrow FOR TABLE artist (id);
             ALTER TABLE album ADD twice INT GENERATED ALWAYS AS (plays * 2) {generated};
             ALTER TABLE track ADD twice INT GENERATED ALWAYS AS (id * 2) STORED"
        ),
        ALBUMS,
    );
    let _running = site.start();
    let albums = database.after(
        &site,
        "UPDATE artist SET name = 'a'; UPDATE album SET title = 'b'; UPDATE track SET name = 'c'",
    );
    assert_eq!(
        albums["2"].to_string(),
        r#"{"title":"b","artist":{"name":"a"},"tracks":[{"name":"c"}]}"#
    );

    database.sql(
        "ALTER TABLE track REPLICA IDENTITY DEFAULT; ALTER PUBLICATION narrow ADD TABLE track (id)",
    );
    site.refuses(&["setup", "--yes"], 1, &["`track`", "another publication", "USING INDEX"]);

    database.sql("DROP PUBLICATION narrow");
    site.ok(&["setup", "--yes"]);
    database.sql("CREATE PUBLICATION later FOR TABLE artist (id)");
    site.refuses(&["wait"], 1, &["refuses updates of `artist`", "rea setup"]);
    site.ok(&["setup", "--yes"]);
    assert_eq!(database.after(&site, "UPDATE artist SET name = 'd'")["2"]["artist"]["name"], "d");

    database.sql(
        "CREATE TABLE guest (album_id INT REFERENCES album, artist_id INT REFERENCES artist) PARTITION BY LIST (album_id);
         ALTER TABLE guest REPLICA IDENTITY FULL",
    );
    let index =
        "[index.main]\ntable = 'artist'\nmany.albums = { table = 'album', through = 'guest' }";
    site.write("rea.toml", database.config(&database.url, index));
    site.refuses(&["setup", "--yes"], 1, &["`guest` has no primary key"]);
}
on_both!(setup_never_makes_the_applications_updates_fail);

fn another_files_setup_takes_nothing_from_a_running_service(server: &Server) {
    let database = Database::create(server);
    let identity = "ALTER TABLE artist REPLICA IDENTITY USING INDEX artist_pkey";
    let site = database.site(&format!("{MUSIC} {identity}"), "[index.main]\ntable = 'artist'");
    let running = site.start();
    database.site("ALTER INDEX artist_pkey RENAME TO renamed", "[index.main]\ntable = 'track'");
    assert_eq!(database.after(&site, "UPDATE artist SET name = 'On'")["1"]["name"], "On");
    drop(running);
    eventually(|| site.rea(&["teardown", "--yes"]).code == 0);
    assert_eq!(database.value("SELECT count(*) FROM pg_class WHERE relreplident = 'f'"), "0");
}
on_both!(another_files_setup_takes_nothing_from_a_running_service);
