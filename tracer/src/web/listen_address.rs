//! Where the server listens.

use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::policy::value::text;

/// `HOST:PORT`, or `:PORT` for every address, as Prometheus exporters take it.
///
/// It holds one address or more, best first, since a machine may have IPv6 turned off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenAddress(pub Vec<SocketAddr>);

impl FromStr for ListenAddress {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let hosts: &[&str] = if text.starts_with(':') { &["[::]", "0.0.0.0"] } else { &[""] };
        let found = hosts.iter().flat_map(|host| format!("{host}{text}").to_socket_addrs());
        let addresses: Vec<_> = found.flatten().collect();
        anyhow::ensure!(
            !addresses.is_empty(),
            "this is not an address with a port; write one such as 127.0.0.1:10073"
        );
        Ok(Self(addresses))
    }
}

impl<'de> Deserialize<'de> for ListenAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text(deserializer)?.parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]
        #[test]
        fn an_address_is_read_back(ip: std::net::IpAddr, port: u16) {
            let address = SocketAddr::new(ip, port);
            prop_assert_eq!(format!(" {address} ").parse().ok(), Some(ListenAddress(vec![address])));
            let ListenAddress(everywhere) = format!(":{port}").parse().unwrap();
            prop_assert!(everywhere.iter().all(|each| each.ip().is_unspecified() && each.port() == port));
        }
    }
}
