//! Live changes pass bulk work, however slow that is.

use std::sync::{Arc, RwLock, mpsc};

use crate::engines::{Gateway, Request};
use crate::support::*;

/// The last album is the only one that is not by artist 1.
fn rig(server: &Server) -> (Rig, Gateway) {
    let schema = format!("{MUSIC} {} UPDATE album SET id = 99999 WHERE id = 2", more_albums(9_000));
    Rig::behind_a_gateway(server, &format!("PRAGMA foreign_keys = OFF; {schema}"), ALBUMS)
}

/// Begins the work, has every request of it stand still, and changes an album meanwhile.
fn passes(
    rig: &Rig,
    gateway: &Gateway,
    is_bulk: fn(&Request) -> bool,
    begin: impl FnOnce() -> Running,
) {
    let (gate, (stuck, is_stuck)) = (Arc::new(RwLock::new(())), mpsc::channel());
    let (closed, waited_at) = (gate.write().unwrap(), gate.clone());
    gateway.set(move |request| {
        if is_bulk(request) {
            let _ = stuck.send(());
            drop(waited_at.read());
        }
        request.forward()
    });
    let _work = begin();
    (0..2).for_each(|_| is_stuck.recv_timeout(PATIENCE).unwrap());
    rig.sql("UPDATE album SET title = 'Live' WHERE id = 99999");
    let path = format!("{}/_source/99999", rig.index());
    eventually(|| rig.engine().get(&path)["title"] == "Live");
    drop(closed);
    rig.wait();
}

fn writes_many(request: &Request) -> bool {
    request.is_write() && request.body.lines().count() > 2
}

on_each!(shared a_first_load: opensearch);
fn a_first_load(server: &Server) {
    let (rig, gateway) = rig(server);
    passes(&rig, &gateway, writes_many, || rig.spawn(&[]));
}

on_each!(shared a_large_fan_out: opensearch);
fn a_large_fan_out(server: &Server) {
    let (rig, gateway) = rig(server);
    let running = rig.start();
    passes(&rig, &gateway, writes_many, || {
        rig.sql("UPDATE artist SET name = 'Cy' WHERE id = 1");
        running
    });
}

on_each!(shared a_rebuild: opensearch);
fn a_rebuild(server: &Server) {
    let (rig, gateway) = rig(server);
    let running = rig.start();
    passes(&rig, &gateway, writes_many, || {
        rig.says("rebuild --detach", 0, &[]);
        running
    });
}

on_each!(shared a_verification: opensearch);
fn a_verification(server: &Server) {
    let (rig, gateway) = rig(server);
    let _running = rig.start();
    let reads_many =
        |request: &Request| request.path.contains("_mget") && request.body.len() > 1_000;
    passes(&rig, &gateway, reads_many, || {
        Running(rig.command(&["verify", rig.index()]).spawn().unwrap())
    });
}
