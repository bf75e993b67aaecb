//! Rights, settings, TLS, and definitions that cannot be followed.

use serde_json::{Value, json};

use super::instance::Instance;
use super::{MUSIC, NOTE_INDEX, NOTES, assert_follows, assert_no_warning, notes, prepare};
use crate::support::{Certificates, Database, Server, Site, on_each};

/// What `check` finds: its problems, and its advice.
fn findings(site: &Site) -> (Vec<String>, String) {
    let report: Value = serde_json::from_str(&site.rea(&["check", "--json"]).out).unwrap();
    let problems = report["problems"].as_array().unwrap().iter();
    (
        problems.map(|problem| problem["message"].as_str().unwrap().into()).collect(),
        report["advice"].to_string(),
    )
}

/// Runs the statements that `check` gives, until it has no more. Returns them.
fn apply_fixes(site: &Site, admin: &Database) -> String {
    let mut applied = String::new();
    while let Some(problem) = findings(site).0.pop() {
        let (_, fix) = problem.split_once("run: ").unwrap_or_else(|| panic!("{problem}"));
        assert!(!applied.contains(fix), "{fix} did not help");
        admin.sql(fix);
        applied += fix;
    }
    applied
}

/// A user with the database's name.
struct Account<'a>(&'a Database);

impl<'a> Account<'a> {
    /// It may read the binlog and has these rights, and the site logs in with it.
    fn with(rights: &[&str], database: &'a Database, site: &Site) -> Self {
        let name = &database.name;
        database.sql(&format!("CREATE USER {name} IDENTIFIED BY 'hunter2'"));
        let account = Self(database);
        for right in rights.iter().chain(&["REPLICATION SLAVE, REPLICATION CLIENT ON *.*"]) {
            database.sql(&format!("GRANT {right} TO {name}"));
        }
        site.write(
            "rea.toml",
            site.read("rea.toml").replace("rea:rea", &format!("{name}:hunter2")),
        );
        account
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        self.0.sql(&format!("DROP USER {}", self.0.name));
    }
}

on_all!(the_grants_that_check_names_are_enough);
fn the_grants_that_check_names_are_enough(server: &Server) {
    let index = "[index.main]\ntable = 'track'\nfields = ['doc']";
    let (database, site) = prepare(
        server,
        &format!("{MUSIC} ALTER TABLE track ADD doc JSON; UPDATE track SET doc = '[]'"),
        index,
    );
    let (name, _account) = (&database.name, Account(&database));
    database.sql(&format!("CREATE USER {name} IDENTIFIED BY 'hunter2'"));
    let log_in = |password: &str| {
        site.write(
            "rea.toml",
            database.config(&database.url.replace("rea:rea", &format!("{name}:{password}")), index),
        );
    };
    log_in("hunter3");
    let ran = site.rea(&["check"]);
    assert!(
        ran.code == 1
            && format!("{ran:?}").contains("password")
            && !format!("{ran:?}").contains("hunter"),
        "{ran:?}"
    );
    log_in("hunter2");
    assert!(findings(&site).0[0].contains(&format!("GRANT SELECT ON `{name}`.* TO `{name}`")));

    // This shows the table, and lets nothing be read.
    database.sql(&format!("GRANT INSERT ON track TO {name}"));
    let applied = apply_fixes(&site, &database);
    for needed in ["REPLICATION SLAVE", "REPLICATION CLIENT", "`track`", "`album`", "`artist`"] {
        assert!(applied.contains(needed), "{needed} in {applied}");
    }
    database.sql(&format!("REVOKE INSERT ON track FROM {name}"));
    assert!(!site.ok(&["setup", "--print"]).out.contains(';'));
    let _running = site.start();
    assert_eq!(database.after(&site, "DELETE FROM artist WHERE id = 1"), json!({"3": {"doc": []}}));
}

on_all!(rights_on_single_columns_are_refused);
fn rights_on_single_columns_are_refused(server: &Server) {
    let schema = format!("{MUSIC} ALTER TABLE track ADD doc JSON; UPDATE track SET doc = '[]'");
    let (database, site) =
        prepare(server, &schema, "[index.main]\ntable = 'track'\nfields = ['doc']");
    let rights = [
        "SELECT (id, doc) ON track",
        "SELECT (id, title, artist_id, plays) ON album",
        "SELECT ON artist",
    ];
    let _account = Account::with(&rights, &database, &site);
    let grant = |table| format!("GRANT SELECT ON `{}`.`{table}` TO", database.name);
    site.refuses(&["run", "--once"], 1, &["single columns", &grant("track")]);
    let applied = apply_fixes(&site, &database);
    assert!(applied.contains(&grant("album")), "{applied}");
    let _running = site.start();
    assert_eq!(database.after(&site, "DELETE FROM artist WHERE id = 1"), json!({"3": {"doc": []}}));
}

on_all!(a_function_is_granted_by_name_and_followed_with_its_body_hidden);
fn a_function_is_granted_by_name_and_followed_with_its_body_hidden(server: &Server) {
    let define = |name: &str, body: &str| {
        format!(
            "DROP FUNCTION IF EXISTS {name}; CREATE FUNCTION {name}(n INT) RETURNS INT DETERMINISTIC NO SQL RETURN {body};"
        )
    };
    let schema = [NOTES, &define("part", "2 * n"), &define("Whole", "part(n)")].concat();
    let (database, site) =
        prepare(server, &schema, &format!("{NOTE_INDEX}computed.x = 'abs(WHOLE(id))'"));
    let _account = Account::with(&["SELECT ON note"], &database, &site);
    assert!(apply_fixes(&site, &database).contains("GRANT EXECUTE ON FUNCTION"));
    // Unlike a right on one function, this outlasts a `DROP`.
    database.sql(&format!("GRANT EXECUTE ON {0}.* TO {0}", database.name));
    let running = site.start();
    assert_eq!(database.after(&site, &define("part", "3 * n"))["1"]["x"], 3);
    drop(running);
    database.sql(&define("Whole", "part(n) + 1"));
    assert_eq!(site.synced()["1"]["x"], 4);
}

on_all!(a_limit_on_connections_is_named_with_its_fix);
fn a_limit_on_connections_is_named_with_its_fix(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    let _account = Account::with(&["SELECT ON note"], &database, &site);
    let limit = |count: u32| {
        database.sql(&format!("ALTER USER {} WITH MAX_USER_CONNECTIONS {count}", database.name));
    };
    limit(1);
    let problems = findings(&site).0;
    let is_refusal = |problem: &String| problem.contains("(1226); run: ALTER USER");
    assert!(problems.iter().any(is_refusal), "{problems:?}");
    limit(11);
    assert!(findings(&site).0[0].contains("may have 11 connections, and rea needs 12"));
    apply_fixes(&site, &database);
    assert_eq!(site.synced(), notes(&database));
}

on_each!(shared an_unknown_way_to_log_in_is_named_with_its_fix: mysql, mysql9);
fn an_unknown_way_to_log_in_is_named_with_its_fix(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    let _account = Account::with(&["SELECT ON note"], &database, &site);
    database
        .sql(&format!("ALTER USER {} IDENTIFIED WITH sha256_password BY 'hunter2'", database.name));
    let problem = findings(&site).0.remove(0);
    let (_, fix) = problem.split_once("; run: ").unwrap_or_else(|| panic!("{problem}"));
    database.sql(&fix.replace("<its password>", "hunter2"));
    assert_eq!(site.synced(), notes(&database));
}

on_each!(shared a_virtual_column_that_changes_by_itself_is_refused: mariadb);
fn a_virtual_column_that_changes_by_itself_is_refused(server: &Server) {
    let schema = "CREATE TABLE t (id INT PRIMARY KEY, `user` INT AS (id + 1) VIRTUAL,
        seen DATETIME AS (now()) VIRTUAL, age INT AS (year(seen) - id) VIRTUAL); INSERT INTO t (id) VALUES (1)";
    let (database, site) = prepare(server, schema, "");
    let define = |rest: &str| {
        site.write(
            "rea.toml",
            database.config(&database.url, &format!("[index.main]\ntable = 't'\n{rest}")),
        );
    };
    for (rest, column) in
        [("fields = ['seen']", "`seen`"), ("fields = []\nwhere = 'age > 1'", "`age`")]
    {
        define(rest);
        site.refuses(&["run", "--once"], 2, &[column, "could change"]);
    }
    define("fields = ['user']");
    assert_eq!(site.synced(), json!({"1": {"user": 2}}));
}

on_each!(shared the_settings_that_check_names_are_enough: mysql, mariadb);
fn the_settings_that_check_names_are_enough(like: &Server) {
    let poor = "--binlog-format=MIXED --binlog-row-image=MINIMAL --binlog-row-metadata=MINIMAL --binlog-expire-logs-seconds=3600 \
        --default-time-zone=+08:00 --sql-mode=ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH --autocommit=0 \
        --loose-gtid-mode=OFF --loose-enforce-gtid-consistency=OFF";
    let mut server = Instance::start(like, poor);
    let schema = "SET autocommit = 1; CREATE TABLE t (id CHAR(9) PRIMARY KEY, at TIMESTAMP NULL)";
    let (database, site) = server.prepare(schema, "[index.main]\ntable = 't'");
    assert!(findings(&site).1.contains("kept for 3600 s"));
    assert_eq!(findings(&site).0.len(), if server.is_mariadb { 3 } else { 4 });
    site.refuses(&["run", "--once"], 1, &["binlog_format is MIXED"]);
    apply_fixes(&site, &database);
    database.sql("SET GLOBAL sql_select_limit = 1");
    database.disconnect();
    let running = site.start();
    let documents = database
        .after(&site, "INSERT INTO t VALUES ('a', '2021-03-04 08:00:00'), ('b', NULL); COMMIT");
    assert_eq!(
        documents,
        json!({"a": {"id": "a", "at": "2021-03-04T00:00:00Z"}, "b": {"id": "b", "at": null}})
    );
    assert_eq!(database.after(&site, "TRUNCATE \"t\""), json!({}));

    drop(running);
    server.restart("--binlog-ignore-db=shop");
    assert!(findings(&site).0[0].contains("leaves out the database `shop`"));
}

on_each!(shared a_server_is_reached_by_each_mode_of_tls_and_by_its_socket: mysql, mariadb);
fn a_server_is_reached_by_each_mode_of_tls_and_by_its_socket(like: &Server) {
    let (mut server, certificates) = (Instance::new(like, ""), Certificates::new("localhost"));
    let [certificate, key] =
        [("server.pem", &certificates.server), ("key.pem", &certificates.server_key)].map(
            |(name, pem)| {
                std::fs::write(server.path(name), pem).unwrap();
                server.path(name).display().to_string()
            },
        );
    server.restart(&format!("--ssl-cert={certificate} --ssl-key={key}"));
    let (database, site) = server.prepare(NOTES, NOTE_INDEX);
    database.sql("SET GLOBAL require_secure_transport = ON");
    site.write("ca.pem", &certificates.authority);
    site.write("other.pem", Certificates::new("localhost").authority);
    let socket = format!("socket={}", server.path("socket").display());
    for (host, parameters, problem) in [
        ("127.0.0.1", "sslmode=disable", Some("cannot log in")),
        ("localhost", "sslrootcert=other.pem", Some("certificate")),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=other.pem", Some("certificate")),
        ("127.0.0.1", "sslrootcert=ca.pem", Some("certificate")),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=ca.pem", None),
        ("localhost", "sslrootcert=ca.pem", None),
        ("127.0.0.1", "sslmode=require", None),
        ("127.0.0.1", "", None),
        ("localhost", &socket, None),
    ] {
        site.write(
            "rea.toml",
            database.config(
                &format!("{}?{parameters}", database.url.replace("127.0.0.1", host)),
                NOTE_INDEX,
            ),
        );
        database.sql("UPDATE note SET body = CONCAT(body, '+')");
        match problem {
            Some(problem) => site.refuses(&["run", "--once"], 1, &[problem]),
            None => assert_eq!(site.synced(), notes(&database), "{parameters}"),
        }
    }
}

on_each!(shared a_server_without_tls_is_refused_where_it_is_required: mariadb);
fn a_server_without_tls_is_refused_where_it_is_required(server: &Server) {
    let (database, site) = prepare(server, NOTES, NOTE_INDEX);
    site.write(
        "rea.toml",
        database.config(&format!("{}?sslmode=require", database.url), NOTE_INDEX),
    );
    site.refuses(&["run", "--once"], 1, &["offers no TLS"]);
}

on_all!(sql_that_can_change_by_itself_is_refused_with_its_line);
fn sql_that_can_change_by_itself_is_refused_with_its_line(server: &Server) {
    let schema = format!(
        "{NOTES} CREATE FUNCTION latest() RETURNS INT READS SQL DATA RETURN (SELECT MAX(id) FROM note);
         CREATE FUNCTION twice(n INT) RETURNS INT DETERMINISTIC NO SQL RETURN 2 * n"
    );
    let (database, site) = prepare(server, &schema, NOTE_INDEX);
    let compute = |sql: &str| {
        site.write(
            "rea.toml",
            database.config(&database.url, &format!("{NOTE_INDEX}computed.x = '''{sql}'''")),
        )
    };
    let changing = [
        "now()",
        "1 + RAND ()",
        "current_date",
        "unix_timestamp()",
        "(select 1)",
        "@x",
        "count(*)",
        "rank() over ()",
    ];
    let wrong = [
        ("latest()", "DETERMINISTIC"),
        ("bodi", "did you mean `body`"),
        ("id = ?", "parameters"),
        ("id /*! + now() */", "comment"),
        ("id +", "syntax"),
    ];
    for (sql, why) in changing.map(|sql| (sql, "could change")).into_iter().chain(wrong) {
        compute(sql);
        site.refuses(&["run", "--once"], 2, &["rea.toml:8", why]);
    }
    compute("twice(id) + unix_timestamp('1970-01-02')");
    assert_eq!(site.synced()["1"]["x"], 86_402);
}

on_all!(a_row_on_which_sql_fails_is_parked_alone);
fn a_row_on_which_sql_fails_is_parked_alone(server: &Server) {
    let index = format!("{NOTE_INDEX}where = 'CAST(views AS UNSIGNED) - 1 >= 0'");
    let (_database, site) = prepare(
        server,
        &format!("{NOTES} INSERT INTO note VALUES (3, 'c', 1); DELETE FROM note WHERE id = 1"),
        &index,
    );
    assert_eq!(site.rea(&["run", "--once"]).code, 3);
    assert_eq!(site.dump("main"), json!({"3": {"body": "c"}}));
}

on_all!(what_cannot_be_followed_or_is_slow_is_named_with_its_fix);
fn what_cannot_be_followed_or_is_slow_is_named_with_its_fix(server: &Server) {
    let schema = format!(
        "{NOTES} CREATE VIEW v AS SELECT * FROM note; CREATE TABLE t (id CHAR(3) PRIMARY KEY, body TEXT) CHARACTER SET dec8"
    );
    let (database, site) = prepare(server, &schema, "[index.main]\ntable = 'v'");
    site.refuses(&["run", "--once"], 2, &["`v` is a view"]);
    let index = "[index.main]\ntable = 'note'\nmany.t = { table = 't', on = { body = 'body' } }";
    site.write("rea.toml", database.config(&database.url, index));
    assert!(findings(&site).0[0].contains("its character set, dec8"));
    apply_fixes(&site, &database);
    assert!(findings(&site).1.contains("`t` ADD INDEX (`body`(64));"), "{:?}", findings(&site));
}

on_all!(deployments_on_one_database_need_different_names);
fn deployments_on_one_database_need_different_names(server: &Server) {
    let ((database, site), second) = (prepare(server, NOTES, NOTE_INDEX), Site::empty());
    let _running = site.start();
    second.write("rea.toml", site.read("rea.toml"));
    second.refuses(&["run", "--once"], 1, &["already following", "another `name`"]);
    second.write("rea.toml", site.read("rea.toml").replacen("name = '", "name = 'b", 1));
    let _second = second.start();
    assert_follows(&database, &site, "UPDATE note SET body = 'new'");
    assert_follows(&database, &second, "DELETE FROM note WHERE id = 1");
    assert_no_warning(&site);
}
