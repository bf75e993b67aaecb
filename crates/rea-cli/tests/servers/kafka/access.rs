//! TLS and SASL. The broker of the tests has no TLS of its own, so that ends in front of it.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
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
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(certificates.server.as_bytes()).unwrap()],
                PrivateKeyDer::from_pem_slice(certificates.server_key.as_bytes()).unwrap(),
            );
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    (broker.advertised, broker.arguments) =
        (listener.local_addr().unwrap().to_string(), vec!["--authentication"]);
    runtime.spawn(end_tls(listener, config.unwrap(), broker.address.clone()));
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
