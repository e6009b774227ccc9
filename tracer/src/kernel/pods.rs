//! The names of Kubernetes pods and containers, taken from the names of the kubelet's log files.
//!
//! The kubelet makes these whatever its runtime is, so kspan needs no API server and no runtime's
//! socket. It lists two folders, and opens no log:
//!
//! ```text
//! /var/log/pods/NAMESPACE_POD_UID/
//! /var/log/containers/POD_NAMESPACE_CONTAINER-ID.log
//! ```
//!
//! Kubernetes allows no `_` in any of these names.

use std::collections::HashMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::incident::Owner;
use crate::incident::cgroup::{self, Cgroup};
use crate::text::untrusted;

pub const LOG_DIR: &str = "/var/log";
/// A pod's tasks can still be freeing their memory after the kubelet has removed its logs.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_mins(5);
/// For each folder. A node runs a few hundred pods at most.
const MAX_NAMES: usize = 8192;

#[derive(Clone)]
struct Listed {
    owner: Owner,
    seen_at: Instant,
}

#[derive(Clone, Default)]
pub struct PodNames {
    by_pod_uid: HashMap<String, Listed>,
    by_container_id: HashMap<String, Listed>,
}

/// The folder of pods and the folder of containers.
pub fn folders(log_dir: &Path) -> [PathBuf; 2] {
    ["pods", "containers"].map(|name| log_dir.join(name))
}

fn in_pod(namespace: &str, pod: &str) -> Owner {
    Owner { namespace: Some(namespace.into()), pod: Some(pod.into()), ..Owner::default() }
}

fn parse_pod(name: &str) -> Option<(String, Owner)> {
    let (namespace, rest) = name.split_once('_')?;
    let (pod, uid) = rest.split_once('_')?;
    Some((cgroup::pod_uid(uid)?, in_pod(namespace, pod)))
}

fn parse_container(name: &str) -> Option<(String, Owner)> {
    let (pod, rest) = name.strip_suffix(".log")?.split_once('_')?;
    let (namespace, rest) = rest.split_once('_')?;
    let (container, id) = rest.rsplit_once('-').filter(|(_, id)| cgroup::is_container_id(id))?;
    Some((id.into(), Owner { container: Some(container.into()), ..in_pod(namespace, pod) }))
}

fn list(
    folder: &Path,
    parse: fn(&str) -> Option<(String, Owner)>,
    known: &mut HashMap<String, Listed>,
    now: Instant,
) -> io::Result<()> {
    known.retain(|_, listed| now < listed.seen_at + KEPT_AFTER_REMOVAL);
    let entries = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    for (count, entry) in entries.enumerate() {
        if count == MAX_NAMES {
            return Err(io::Error::other(format!("it has over {MAX_NAMES} entries")));
        }
        if let Some((key, owner)) = parse(&untrusted::text(entry?.file_name().as_bytes())) {
            known.insert(key, Listed { owner, seen_at: now });
        }
    }
    Ok(())
}

impl PodNames {
    /// Lists both folders again. A folder that is missing is no fault: most machines have neither.
    pub fn refresh(&mut self, log_dir: &Path, now: Instant) -> Result<(), String> {
        let [pods, containers] = folders(log_dir);
        let outcomes = [
            (&pods, list(&pods, parse_pod, &mut self.by_pod_uid, now)),
            (&containers, list(&containers, parse_container, &mut self.by_container_id, now)),
        ];
        for known in [&mut self.by_pod_uid, &mut self.by_container_id] {
            if known.len() > MAX_NAMES {
                known.retain(|_, listed| listed.seen_at == now);
            }
        }
        outcomes.into_iter().try_for_each(|(folder, outcome)| {
            outcome.map_err(|error| format!("cannot list {} ({error})", folder.display()))
        })
    }

    pub fn pod_count(&self) -> usize {
        self.by_pod_uid.len()
    }

    /// The owner of the cgroup at `path`. This reads no file.
    pub fn owner(&self, path: &str) -> Owner {
        let cgroup = Cgroup::parse(path);
        let unnamed = Owner::of(&cgroup);
        let by_container = cgroup.container.and_then(|each| self.by_container_id.get(each.id));
        // A container's log appears only after it has started, and a pod's sandbox never has one.
        let by_pod = cgroup.pod_uid.and_then(|uid| self.by_pod_uid.get(&uid));
        let Some(Listed { owner: named, .. }) = by_container.or(by_pod).cloned() else {
            return unnamed;
        };
        Owner { unit: unnamed.unit, container: named.container.or(unnamed.container), ..named }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const UID: &str = "3f2a9c1e-0a1b-4c5d-8e9f-001122334455";

    fn names(known: &PodNames, id: &str) -> [Option<String>; 3] {
        let owner = known.owner(&format!("/kubepods/burstable/pod{UID}/{id}"));
        [owner.namespace, owner.pod, owner.container]
    }

    #[test]
    fn names_come_with_the_logs_and_outlast_them_for_a_while() {
        let log_dir = tempfile::tempdir().unwrap();
        let log_dir = log_dir.path();
        let id = "0123456789abcdef".repeat(4);
        let unnamed = [None, None, Some("0123456789ab".to_owned())];
        let named = |container: &str| ["shop", "db-0", container].map(|name| Some(name.to_owned()));
        let now = Instant::now();
        let mut known = PodNames::default();
        known.refresh(log_dir, now).unwrap();
        assert_eq!(names(&known, &id), unnamed);

        fs::create_dir_all(log_dir.join(format!("pods/shop_db-0_{UID}"))).unwrap();
        fs::create_dir_all(log_dir.join("pods/lost+found")).unwrap();
        known.refresh(log_dir, now).unwrap();
        assert_eq!((names(&known, &id), known.pod_count()), (named("0123456789ab"), 1));

        fs::create_dir(log_dir.join("containers")).unwrap();
        let link = log_dir.join(format!("containers/db-0_shop_pg-main\x1b-{id}.log"));
        std::os::unix::fs::symlink("nowhere", link).unwrap();
        known.refresh(log_dir, now).unwrap();
        assert_eq!(names(&known, &id), named(r"pg-main\x1b"));

        folders(log_dir).iter().for_each(|folder| fs::remove_dir_all(folder).unwrap());
        known.refresh(log_dir, now + KEPT_AFTER_REMOVAL / 2).unwrap();
        assert_eq!(names(&known, &id), named(r"pg-main\x1b"));
        known.refresh(log_dir, now + KEPT_AFTER_REMOVAL).unwrap();
        assert_eq!(names(&known, &id), unnamed);
    }

    #[test]
    fn a_folder_that_cannot_be_listed_is_named_and_the_other_still_serves() {
        let log_dir = tempfile::tempdir().unwrap();
        let id = "f".repeat(64);
        fs::write(log_dir.path().join("pods"), "").unwrap();
        fs::create_dir_all(log_dir.path().join(format!("containers/db-0_shop_pg-{id}.log")))
            .unwrap();
        let mut known = PodNames::default();
        let fault = known.refresh(log_dir.path(), Instant::now()).unwrap_err();
        assert!(fault.contains("/pods (Not a directory"), "{fault}");
        assert_eq!(names(&known, &id)[1].as_deref(), Some("db-0"));
    }
}
