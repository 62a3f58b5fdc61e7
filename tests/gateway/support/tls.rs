use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A private certificate authority, and a certificate from it for 127.0.0.1.
pub struct Authority {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    _folder: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let cert =
            CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &issuer).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let [ca, cert, key] =
            [("ca", issuer.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())].map(
                |(name, pem)| {
                    let path = folder.path().join(name);
                    std::fs::write(&path, pem).unwrap();
                    path
                },
            );
        Self { ca, cert, key, _folder: folder }
    }

    /// For an HTTP/1.1 server.
    pub fn acceptor(&self) -> tokio_rustls::TlsAcceptor {
        let mut config = levee::config::Tls { cert: self.cert.clone(), key: self.key.clone() }
            .server_config()
            .unwrap();
        config.alpn_protocols.clear();
        Arc::new(config).into()
    }

    pub fn listener_toml(&self) -> String {
        format!("tls = {{ cert = {:?}, key = {:?} }}", self.cert, self.key)
    }

    pub async fn connect(
        &self,
        address: std::net::SocketAddr,
        protocol: &str,
    ) -> std::io::Result<tokio_rustls::client::TlsStream<tokio::net::TcpStream>> {
        let mut config = levee::config::client_tls("ca", Some(&self.ca)).unwrap();
        config.alpn_protocols = vec![protocol.into()];
        let socket = tokio::net::TcpStream::connect(address).await?;
        tokio_rustls::TlsConnector::from(Arc::new(config))
            .connect(address.ip().into(), socket)
            .await
    }
}
