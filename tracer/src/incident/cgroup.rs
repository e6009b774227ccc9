//! Labels for cgroups that stay the same across instances and hosts.

/// The container, pod or systemd unit that a cgroup belongs to, or else its path.
pub fn label(path: &str) -> String {
    let names: Vec<_> = path.split('/').filter(|name| !name.is_empty()).collect();
    let unit = names.iter().find(|name| name.ends_with(".service") || name.ends_with(".scope"));
    let label = None
        .or_else(|| names.iter().find_map(|name| pod(name)))
        .or_else(|| (0..names.len()).find_map(|depth| container(&names[..=depth])))
        .or_else(|| unit.map(|unit| folded_unit(unit)))
        .unwrap_or_else(|| path.to_owned());
    label[..label.floor_char_boundary(128)].to_owned()
}

/// `kubepods-burstable-pod<uid>.slice` under systemd, and `pod<uid>` without it.
fn pod(name: &str) -> Option<String> {
    let (_, uid) = name.trim_end_matches(".slice").rsplit_once("pod")?;
    (uid.len() >= 32 && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-' || c == '_'))
        .then(|| format!("pod:{}", &uid[..8]))
}

/// `docker-<id>.scope` under systemd, and `docker/<id>` without it; shortened as the runtimes show it.
fn container(names: &[&str]) -> Option<String> {
    let (name, parents) = names.split_last()?;
    let name = name.trim_end_matches(".scope");
    let (runtime, id) =
        name.rsplit_once('-').unwrap_or((parents.last().unwrap_or(&"container"), name));
    let runtime = if runtime == "libpod" { "podman" } else { runtime };
    (id.len() == 64 && id.chars().all(|c| c.is_ascii_hexdigit()))
        .then(|| format!("{runtime}:{}", &id[..12]))
}

/// Logins and one-off commands get a new unit each time.
fn folded_unit(unit: &str) -> String {
    let (stem, suffix) = unit.rsplit_once('.').unwrap_or((unit, ""));
    match ["session", "run"]
        .into_iter()
        .find(|kind| stem.split_once('-').is_some_and(|(first, _)| first == *kind))
    {
        Some(kind) if stem.contains(|c: char| c.is_ascii_digit()) => format!("{kind}.{suffix}"),
        _ => unit.replace(r"\x2d", "-"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn cgroups_go_by_their_unit_container_or_pod() {
        let id = "0123456789abcdef".repeat(4);
        for (path, label) in [
            (
                "/system.slice/system-postgresql.slice/postgresql@17-main.service/workers"
                    .to_owned(),
                "postgresql@17-main.service",
            ),
            (format!("/system.slice/docker-{id}.scope"), "docker:0123456789ab"),
            (format!("/docker/{id}"), "docker:0123456789ab"),
            (
                format!("/user.slice/user@1000.service/user.slice/libpod-{id}.scope/container"),
                "podman:0123456789ab",
            ),
            (
                format!(
                    "/kubepods.slice/kubepods-pod6f1c2d3e_0a1b_4c5d_8e9f_001122334455.slice/cri-containerd-{id}.scope"
                ),
                "pod:6f1c2d3e",
            ),
            ("/user.slice/user-1000.slice/session-41.scope".to_owned(), "session.scope"),
            (
                r"/machine.slice/machine-qemu\x2d1\x2dweb.scope/libvirt/vcpu0".to_owned(),
                "machine-qemu-1-web.scope",
            ),
            ("/batch/job".to_owned(), "/batch/job"),
            ("/".to_owned(), "/"),
        ] {
            assert_eq!(super::label(&path), label);
        }
    }
}
