//! The Unix socket in the state folder, for the service and its group.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use tokio::net::UnixListener;

const NAME: &str = "kspan.sock";
/// A socket's address holds no longer a path.
const LONGEST_PATH_BYTES: usize = 107;
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Socket {
    pub(super) listener: UnixListener,
}

impl Socket {
    /// The caller holds the folder's lock, so a socket that is there already is a dead daemon's.
    pub fn bind(state_dir: &Path) -> Result<Self> {
        let bind = |path: &Path| {
            // If this matters, then binding fails.
            let _ = fs::remove_file(path);
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o660))?;
            Ok(Self { listener })
        };
        with_address(state_dir, bind).with_context(|| {
            format!("`kspan top` will not work without {}", state_dir.join(NAME).display())
        })
    }

    /// Waits until nothing answers in the folder and a socket can be made there, as when the
    /// folder was removed, or its disk has become writable.
    pub(super) async fn replacement(state_dir: &Path) -> Self {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let dir = state_dir.to_owned();
            let replace = move || {
                let gone = [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused];
                connect(&dir).err().filter(|error| gone.contains(&error.kind()))?;
                Self::bind(&dir).ok()
            };
            if let Ok(Some(socket)) = tokio::task::spawn_blocking(replace).await {
                return socket;
            }
        }
    }
}

pub fn connect(state_dir: &Path) -> io::Result<UnixStream> {
    with_address(state_dir, |path| UnixStream::connect(path))
}

fn with_address<T>(dir: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(NAME);
    if path.as_os_str().len() <= LONGEST_PATH_BYTES {
        return action(&path);
    }
    let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    action(&PathBuf::from(format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd())))
}
