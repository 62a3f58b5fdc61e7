//! Reading certificates and keys into rustls settings.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig, WantsVerifier,
    WantsVersions,
};

use super::{ConfigError, Tls};

/// Empty on a machine with no CA certificates, where plain HTTP must still work.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

fn read_pem(key: &str, path: &Path) -> Result<String, ConfigError> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        ConfigError::at(key, format!("cannot read {}: {error}", path.display()))
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(key, path)?.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        ConfigError::at(key, format!("{} holds no certificate; give a PEM file", path.display()))
    })
}

/// Trusts only the authorities in `ca_file`, or else the system's. `key` names it in errors.
pub fn client_tls(key: &str, ca_file: Option<&Path>) -> Result<ClientConfig, ConfigError> {
    let roots = match ca_file {
        None => SYSTEM_ROOTS.clone(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            for certificate in certificates(key, path)? {
                roots.add(certificate).map_err(|error| ConfigError::at(key, error))?;
            }
            Arc::new(roots)
        }
    };
    Ok(trusting(roots))
}

/// For connections that will never use TLS, without the cost of reading the system's authorities.
pub fn unused_tls() -> ClientConfig {
    trusting(RootCertStore::empty().into())
}

fn trusting(roots: Arc<RootCertStore>) -> ClientConfig {
    with_versions(ClientConfig::builder_with_provider)
        .with_root_certificates(roots)
        .with_no_client_auth()
}

fn with_versions<Side: ConfigSide>(
    builder: impl FnOnce(Arc<CryptoProvider>) -> ConfigBuilder<Side, WantsVersions>,
) -> ConfigBuilder<Side, WantsVerifier> {
    let builder = builder(rustls::crypto::aws_lc_rs::default_provider().into());
    builder.with_safe_default_protocol_versions().expect("the provider has TLS 1.2 and 1.3")
}

impl Tls {
    pub fn server_config(&self) -> Result<ServerConfig, ConfigError> {
        let chain = certificates("tls.cert", &self.cert)?;
        let key = PrivateKeyDer::from_pem_slice(read_pem("tls.key", &self.key)?.as_bytes())
            .map_err(|_| {
                ConfigError::at("tls.key", "holds no private key; give an unencrypted PEM file")
            })?;
        let mut config = with_versions(ServerConfig::builder_with_provider)
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(|error| {
                ConfigError::at("tls.key", format!("{error}; give the key of tls.cert"))
            })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }
}
