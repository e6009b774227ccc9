//! Values that are spelled the same in a flag and in the file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use toml::Value;

use crate::units;

/// A value as the text of a flag, so that a bare number gets the same advice in both places.
pub fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => other.to_string(),
    })
}

/// A positive duration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval(pub Duration);

impl Interval {
    pub fn ns(self) -> u64 {
        units::nanos(self.0)
    }
}

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        units::parse_duration(text).map(Self)
    }
}

impl<'de> Deserialize<'de> for Interval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text(deserializer)?.parse().map_err(D::Error::custom)
    }
}

/// The kernel allows no more threads than this.
const MAX_TASKS: u32 = 1 << 22;

pub fn parse_max_tasks(text: &str) -> Result<u32, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_TASKS).contains(count));
    count.ok_or_else(|| format!("write a number of threads from 1 to {MAX_TASKS}"))
}

pub fn max_tasks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    parse_max_tasks(&text(deserializer)?).map(Some).map_err(D::Error::custom)
}

/// `HOST:PORT`, or `:PORT` for every address, as Prometheus exporters take it.
///
/// It holds one address or more, best first, since a machine may have IPv6 turned off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenAddress(pub Vec<SocketAddr>);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let hosts: &[&str] = if text.starts_with(':') { &["[::]", "0.0.0.0"] } else { &[""] };
        let found = hosts.iter().flat_map(|host| format!("{host}{text}").to_socket_addrs());
        let addresses: Vec<_> = found.flatten().collect();
        if addresses.is_empty() {
            return Err(
                "this is not an address with a port; write one such as 127.0.0.1:10073".into()
            );
        }
        Ok(Self(addresses))
    }
}

impl<'de> Deserialize<'de> for ListenAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text(deserializer)?.parse().map_err(D::Error::custom)
    }
}

/// A list, whose brackets may be left out if it has one item.
#[derive(Clone, Debug)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values = match Value::deserialize(deserializer)? {
            Value::Array(values) => values,
            value => vec![value],
        };
        let item = |value: Value| {
            value.try_into().map_err(|error: toml::de::Error| D::Error::custom(error.message()))
        };
        values.into_iter().map(item).collect::<Result<_, _>>().map(Self)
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
            prop_assert_eq!(format!(" {address} ").parse(), Ok(ListenAddress(vec![address])));
            let ListenAddress(everywhere) = format!(":{port}").parse().unwrap();
            prop_assert!(everywhere.iter().all(|each| each.ip().is_unspecified() && each.port() == port));
        }
    }
}
