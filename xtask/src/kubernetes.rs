//! The manifests in `deploy/kubernetes`: writing their rules, and validating them.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cache, dist, files, packages, process, workspace};

/// It carries the schemas of Kubernetes' own kinds.
const VALIDATOR: &str = "kubernetes-validate==1.37.0";

const RULES_HEAD: &str = "\
# `cargo xtask build-rules` writes this from the two files of rules in deploy/prometheus.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kspan
  namespace: kspan
spec:
  groups:
";

fn manifest(name: &str) -> PathBuf {
    workspace::root().join("deploy/kubernetes").join(name)
}

/// The Prometheus Operator takes the same groups as a file of rules has, one level deeper.
fn rules() -> Result<String> {
    let mut text = RULES_HEAD.to_owned();
    for name in ["recording.yml", "alerts.yml"] {
        let file = files::read_text(&workspace::root().join("deploy/prometheus").join(name))?;
        let (_, groups) =
            file.split_once("groups:\n").with_context(|| format!("{name} has no groups"))?;
        for line in groups.lines() {
            text += format!("  {line}").trim_end();
            text.push('\n');
        }
    }
    Ok(text)
}

pub fn write_rules() -> Result<()> {
    files::write(&manifest("rules.yaml"), rules()?)
}

/// The folder that has the validator.
pub fn validator() -> Result<PathBuf> {
    packages::provide(&[("pip3", "python3-pip")])?;
    cache::entry(&VALIDATOR.replace("==", "-"), |folder| {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", VALIDATOR, "--target"]).arg(folder);
        process::capture(&mut pip).map(drop)
    })
}

pub fn check() -> Result<()> {
    ensure!(
        files::read_text(&manifest("rules.yaml"))? == rules()?,
        "deploy/kubernetes/rules.yaml is out of date; run `cargo xtask build-rules`"
    );
    let daemon_set = manifest("daemonset.yaml");
    let image = format!("image: kspan:{}\n", dist::VERSION);
    ensure!(
        files::read_text(&daemon_set)?.contains(&image),
        "daemonset.yaml does not have `{}`",
        image.trim()
    );
    let mut validate = Command::new("python3");
    validate.args(["-m", "kubernetes_validate", "--strict"]).arg(daemon_set);
    process::run(validate.env("PYTHONPATH", validator()?))
}
