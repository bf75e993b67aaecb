//! TLS and SASL. The broker of the tests has no TLS of its own, so that ends in front of it.

use std::sync::Arc;

use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::*;

async fn end_tls(listener: TcpListener, config: ServerConfig, broker: String) {
    let acceptor = TlsAcceptor::from(Arc::new(config));
    while let Ok((near, _)) = listener.accept().await {
        let (acceptor, broker) = (acceptor.clone(), broker.clone());
        tokio::spawn(async move {
            let (mut near, mut far) =
                (acceptor.accept(near).await?, TcpStream::connect(broker).await?);
            tokio::io::copy_bidirectional(&mut near, &mut far).await
        });
    }
}

#[test]
fn it_logs_in_over_tls_and_says_what_is_wrong_with_either() {
    let Some(mut broker) = Broker::start() else { return };
    let url = format!("tcp://{}", broker.address);
    assert!(
        broker
            .command()
            .args(["user", "create", "--broker", &url, "shop", "right-secret"])
            .status()
            .unwrap()
            .success()
    );

    let (certificates, runtime) =
        (Certificates::new("127.0.0.1"), tokio::runtime::Runtime::new().unwrap());
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    (broker.advertised, broker.arguments) =
        (listener.local_addr().unwrap().to_string(), vec!["--authentication"]);
    runtime.spawn(end_tls(listener, certificates.server_config(), broker.address.clone()));
    broker.restart();

    let site = Site::new(MUSIC, ALBUMS);
    site.write("ca.pem", &certificates.authority);
    let log_in = |rest| {
        site.configure(&format!(
            "{ALBUMS}\n[log]\nkafka = '{}'\nuser = 'shop'\n{rest}",
            broker.advertised
        ))
    };
    for (settings, words) in [
        ("password = 'right-secret'", "certificate verify failed"),
        ("password = 'wrong-secret'\nca_file = 'ca.pem'", "SASL"),
    ] {
        log_in(settings);
        let ran = site.rea(&["check"]);
        assert!(
            ran.code == 1 && ran.err.contains(words) && !ran.err.contains("-secret"),
            "{ran:#?}"
        );
    }
    log_in("password = 'right-secret'\nca_file = 'ca.pem'");
    assert_eq!(site.synced()["2"]["title"], "Second");
}
