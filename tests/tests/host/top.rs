//! `kspan top`, in a real terminal and in a pipe.

use std::path::Path;
use std::process::Command;

use kspan_tests::*;
use tempfile::TempDir;

/// A tmux server of the test's own, with one window.
struct Terminal(TempDir);

impl Terminal {
    fn top(state_dir: &Path) -> Self {
        let terminal = Self(TempDir::new().unwrap());
        let script = r#"before=$(stty -g); "$KSPAN_BIN" top --state-dir "$0"; echo "status $?"
            [ "$(stty -g)" = "$before" ] && echo "as it was"; read -r _"#;
        let dir = state_dir.to_str().unwrap();
        succeed(&mut terminal.tmux(&[
            "new-session",
            "-d",
            "-x120",
            "-y32",
            "sh",
            "-c",
            script,
            dir,
        ]));
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f/dev/null", "-S"]).arg(self.0.path().join("tmux")).args(arguments);
        tmux
    }

    fn press(&self, key: &str) {
        succeed(&mut self.tmux(&["send-keys", key]));
    }

    fn resize(&self, columns: u16, rows: u16) {
        succeed(&mut self.tmux(&["resize-window", &format!("-x{columns}"), &format!("-y{rows}")]));
    }

    fn text(&self) -> String {
        finish(&mut self.tmux(&["capture-pane", "-p"])).stdout
    }

    #[track_caller]
    fn await_text(&self, words: &[&str]) {
        let has_all = |text: String| words.iter().all(|word| text.contains(word));
        wait_for(&format!("{words:?}"), || has_all(self.text()).then_some(()));
    }

    /// The words of an incident's row.
    fn await_row(&self, state: &str) -> Vec<String> {
        wait_for(state, || {
            let text = self.text();
            let row = text.lines().find(|row| row.starts_with(state) && row.contains("readv"))?;
            Some(row.split_whitespace().map(String::from).collect())
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.text());
        }
        finish(&mut self.tmux(&["kill-server"]));
    }
}

#[test]
fn the_live_view_follows_a_stall_through_resizes_and_a_restart() {
    let dir = TempDir::new().unwrap();
    let daemon = Daemon::run_in(dir.path(), &["--comm=ks-watched", "--lockup-time=1h"]);
    let terminal = Terminal::top(dir.path());
    terminal.await_text(&["None yet", "SYSCALL", "ksoftirqd", "PREEMPT/s"]);

    let stuck = Running::workload("urandom 60000 --name ks-watched");
    let first = terminal.await_row("open");
    wait_for("the span to grow", || (terminal.await_row("open")[2] != first[2]).then_some(()));
    terminal.await_text(&["get_random_bytes_user <", "user: ", "MOSTLY IN"]);
    drop(stuck);
    let id = terminal.await_row("closed").into_iter().nth_back(1).unwrap();
    daemon.await_record(&[("id", &id), ("state", "closed")]);
    terminal.press("Tab");
    terminal.await_text(&["Kernel paths, most time first", "get_random_bytes_user", "ks-watched"]);
    terminal.press("Tab");
    terminal.press("Enter");
    terminal.await_text(&["in syscall readv", "samples:"]);
    terminal.press("Escape");
    terminal.await_text(&["CULPRIT"]);

    terminal.resize(1, 1);
    terminal.resize(50, 8);
    terminal.await_text(&["readv", "CULPRIT", "q quit"]);
    terminal.resize(160, 50);
    terminal.await_text(&[&id, "MOSTLY IN"]);

    wait_for("the record", || stored(dir.path(), &["--state=closed"]).pop());
    drop(daemon);
    terminal.await_text(&["kspan is not running"]);
    let _restarted = Daemon::run_in(dir.path(), &["--comm=ks-watched", "--lockup-time=77s"]);
    terminal.await_text(&["lockup at 77.0 s", &id]);
    assert!(!terminal.text().contains("not running"));
    terminal.press("q");
    terminal.await_text(&["status 0", "as it was"]);
}

#[test]
fn a_pipe_gets_one_plain_snapshot_in_which_names_are_inert() {
    let mut daemon = Daemon::run(&["--comm=ks-*2J"]);
    let dir = daemon.state_dir();
    let top = || kspan(&["top", "--state-dir", dir.to_str().unwrap()]);
    let _stuck = Running::workload("urandom 60000 --name ks-\x1b[2J");
    daemon.await_record(&[("state", "open")]);
    let text = succeed(&mut top());
    for word in ["Longest span", r"ks-\x1b[2J[", "get_random_bytes_user <", "kworker", "by process"]
    {
        assert!(text.contains(word), "{word} in {text}");
    }
    assert!(!text.contains('\x1b') && text.matches("Longest span").count() == 1, "{text}");

    daemon.stop();
    assert_refused(&mut top(), 1, &["no kspan is running", "--state-dir"]);
}
