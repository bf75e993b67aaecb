//! The binlog's connection logs in by itself.

use std::net::{Shutdown, TcpListener, TcpStream};

use super::instance::Instance;
use super::{NOTE_INDEX, NOTES, notes};
use crate::support::{Database, Server, on_each};

/// A port that leads to the server, which forgets the passwords that it has seen before each connection.
fn forgetful_port(server: &Instance) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (own, port, url) =
        (listener.local_addr().unwrap().port(), server.port, server.database().url.clone());
    std::thread::spawn(move || {
        let admin = Database::open(&url);
        for near in listener.incoming().flatten() {
            admin.sql("FLUSH LOCAL PRIVILEGES");
            let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for ends in [[&near, &far], [&far, &near]] {
                let [mut from, mut to] = ends.map(|end| end.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                });
            }
        }
    });
    own
}

on_each!(shared each_way_to_log_in_works_with_and_without_tls: mysql);
fn each_way_to_log_in_works_with_and_without_tls(like: &Server) {
    let server = Instance::start(like, "--mysql-native-password=ON");
    let ((database, site), port) = (server.prepare(NOTES, NOTE_INDEX), forgetful_port(&server));
    database.sql(
        "CREATE USER reader; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO reader",
    );
    for plugin in ["caching_sha2_password", "mysql_native_password"] {
        for password in ["", "longer-than-the-twenty-bytes-of-a-nonce"] {
            database.sql(&format!("ALTER USER reader IDENTIFIED WITH {plugin} BY '{password}'"));
            for mode in ["disable", "require"] {
                let url = format!("mysql://reader:{password}@127.0.0.1:{port}/shop?sslmode={mode}");
                site.write("rea.toml", database.config(&url, NOTE_INDEX));
                database.sql("UPDATE note SET body = CONCAT(body, '+')");
                assert_eq!(site.synced(), notes(&database), "{plugin} {url}");
            }
        }
    }
}
