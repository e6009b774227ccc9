//! The container image under runc, with what the DaemonSet grants it and nothing more.

use std::fs;
use std::path::Path;
use std::process::Command;

use kspan_tests::*;
use serde::Deserialize;
use serde_json::{Value, json};

const FOLDER: &str = "/run/node";
const NODE: &str = "node-7";

fn manifest(kind: &str) -> Value {
    let text = include_str!("../../../deploy/kubernetes/daemonset.yaml");
    let documents = serde_norway::Deserializer::from_str(text);
    let mut objects = documents.map(|document| Value::deserialize(document).unwrap());
    objects.find(|object| object["kind"] == kind).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn bind(source: &str, destination: &Value, is_read_only: bool) -> Value {
    let access = if is_read_only { "ro" } else { "rw" };
    json!({ "type": "bind", "source": source, "destination": destination, "options": ["rbind", access] })
}

/// Makes the folder behind a volume, as the kubelet would.
fn provide(volume: &Value) -> String {
    if let Some(path) = volume["hostPath"]["path"].as_str() {
        fs::create_dir_all(path).unwrap();
        return path.into();
    }
    let folder = format!("{FOLDER}/config");
    fs::create_dir(&folder).unwrap();
    for (name, text) in manifest("ConfigMap")["data"].as_object().unwrap() {
        fs::write(Path::new(&folder).join(name), text.as_str().unwrap()).unwrap();
    }
    folder
}

/// Does to a runtime's configuration what the kubelet does for this pod.
fn apply(pod: &Value, config: &mut Value) {
    let container = &pod["containers"][0];
    let security = &container["securityContext"];
    assert!(security["privileged"].is_null() && pod["hostNetwork"].is_null());
    assert_eq!(security["capabilities"]["drop"], json!(["ALL"]));
    let added = list(&security["capabilities"]["add"]).iter();
    let added: Vec<_> = added.map(|name| format!("CAP_{}", name.as_str().unwrap())).collect();

    let process = &mut config["process"];
    process["capabilities"] = json!({ "bounding": added, "effective": added, "permitted": added });
    process["user"]["uid"] = security["runAsUser"].clone();
    process["noNewPrivileges"] = json!(security["allowPrivilegeEscalation"] == false);
    process["args"] = [&list(&process["args"])[..1], list(&container["args"])].concat().into();
    assert_eq!(container["env"][0]["valueFrom"]["fieldRef"]["fieldPath"], "spec.nodeName");
    process["env"] = json!([format!("{}={NODE}", container["env"][0]["name"].as_str().unwrap())]);
    config["root"]["readonly"] = security["readOnlyRootFilesystem"].clone();
    if pod["hostPID"] == true {
        config["linux"]["namespaces"].as_array_mut().unwrap().retain(|each| each["type"] != "pid");
    }
    let mounts = config["mounts"].as_array_mut().unwrap();
    for mount in list(&container["volumeMounts"]) {
        let volume = list(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
        mounts.retain(|earlier| earlier["destination"] != mount["mountPath"]);
        mounts.push(bind(
            &provide(volume.unwrap()),
            &mount["mountPath"],
            mount["readOnly"] == true,
        ));
    }
}

fn runc(name: &str, config: &Value) -> Command {
    let bundle = format!("{FOLDER}/{name}");
    fs::create_dir_all(format!("{bundle}/rootfs")).unwrap();
    fs::write(format!("{bundle}/config.json"), config.to_string()).unwrap();
    let mut runc = Command::new("runc");
    runc.args(["run", "--bundle", &bundle, name]);
    runc
}

#[test]
fn the_image_reports_a_stall_in_another_container_under_the_names_of_its_pod() {
    const UID: &str = "3f2a9c1e-0a1b-4c5d-8e9f-001122334455";
    let id = "0123456789abcdef".repeat(4);
    let version = succeed(&mut kspan(&["--version"]));
    succeed(&mut shell(&format!(
        r#"mkdir -p {FOLDER}/image; cd {FOLDER}; tar -xf "$KSPAN_IMAGE" -C image
        umoci unpack --image image:{} kspan
        mkdir -p /var/log/pods/shop_db-0_{UID} /var/log/containers
        touch /var/log/containers/db-0_shop_main-{id}.log"#,
        version.split_whitespace().last().unwrap()
    )));
    let mut plain =
        Record::parse(&fs::read_to_string(format!("{FOLDER}/kspan/config.json")).unwrap()).0;
    plain["process"]["terminal"] = json!(false);
    let mut config = plain.clone();
    apply(&manifest("DaemonSet")["spec"]["template"]["spec"], &mut config);
    let mut kspan = Daemon::start(&mut runc("kspan", &config));
    assert!(!kspan.log().contains("warning"), "{}", kspan.log());

    let mut other = plain;
    other["linux"]["cgroupsPath"] = json!(format!("/kubepods/burstable/pod{UID}/{id}"));
    other["process"]["args"] = json!(["/workload", "urandom", "3000"]);
    let mounts = other["mounts"].as_array_mut().unwrap();
    mounts.push(bind(&variable("KSPAN_WORKLOAD"), &json!("/workload"), true));
    mounts.extend(["/lib", "/lib64"].map(|folder| bind(folder, &json!(folder), true)));
    succeed(&mut runc("database", &other));

    let record = kspan.await_record(&[("name", "readv"), ("state", "closed")]);
    record.assert_is(&[
        ("host", NODE),
        ("namespace", "shop"),
        ("pod", "db-0"),
        ("container", "main"),
        ("exe", "/workload"),
        ("why", "The file is /dev/urandom."),
        ("preempt_model", "lazy"),
    ]);
    record.assert_frame("get_random_bytes_user");
    assert_ne!(record.0["user_stack"][0], "[unresolved]", "{record:?}");
    kspan.stop();
    assert_eq!(stored(Path::new("/var/lib/kspan"), &["--pod=db-0", "--name=readv"]).len(), 1);
}
