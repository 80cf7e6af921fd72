//! A property test: after any sequence of edits, by kprov or by hand, the objects equal those of a fresh apply.

use serde_json::{Value, json};

use super::{assert_plan_is_empty, format_crd, set_addons};
use crate::lab::Lab;

const SEED: u64 = 17;
const ROUND_COUNT: usize = 8;
/// The number of independently edited groups of objects.
const GROUP_COUNT: usize = 5;
const FEATURE_COUNT: usize = 26;
/// The ways in which someone applies different values by hand, before the next deploy.
const MANUAL_FLAGS: [&str; 3] =
    ["", "--server-side --force-conflicts", "--server-side --force-conflicts --field-manager kubectl-edit"];

/// Selects the optional fields of a group of objects, and their values.
#[derive(Clone, Copy)]
struct Group {
    index: usize,
    features: [bool; FEATURE_COUNT],
    revision: u32,
}

/// Removes the null fields and items that stand for absent ones.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}

impl Group {
    fn generate_objects(&self) -> Vec<Value> {
        let when = |feature: usize, value: Value| if self.features[feature] { value } else { Value::Null };
        let (name, text, number) =
            (format!("group-{}", self.index), json!(format!("value-{}", self.revision)), self.revision + 1);
        let metadata = json!({ "name": name, "labels": { "tier": when(0, text.clone()) }, "annotations": when(1, json!({ "note": text })) });
        let entries = json!({ "fixed": "a", "b": when(2, text.clone()), "c": when(3, text.clone()) });
        let variable = if self.features[4] {
            json!({ "name": "A", "value": text })
        } else {
            json!({ "name": "A", "valueFrom": { "fieldRef": { "fieldPath": "metadata.name" } } })
        };
        let handler = if self.features[5] {
            json!({ "httpGet": { "port": 80 }, "periodSeconds": number })
        } else {
            json!({ "exec": { "command": [text] } })
        };
        let volume = if self.features[6] {
            json!({ "name": "data", "emptyDir": {} })
        } else {
            json!({ "name": "data", "configMap": { "name": text } })
        };
        let strategy = if self.features[7] {
            json!({ "type": "Recreate" })
        } else {
            json!({ "rollingUpdate": { "maxSurge": number } })
        };
        let container = json!({
            "name": "main", "image": format!("example.com/main:{number}"),
            "env": when(8, json!([variable, when(9, json!({ "name": "B", "value": text }))])),
            "args": when(10, json!([text])),
            "livenessProbe": when(11, handler),
            "ports": when(12, json!([{ "containerPort": 80 }, when(13, json!({ "containerPort": 81, "name": text }))])),
            "resources": when(14, json!({ "requests": { "cpu": format!("0.{number}") } })),
        });
        let pod = json!({
            "containers": [container, when(15, json!({ "name": "sidecar", "image": format!("example.com/sidecar:{number}") }))],
            "serviceAccountName": when(16, text.clone()),
            "nodeSelector": when(17, json!({ "zone": text })),
            "volumes": when(18, json!([volume])),
            "securityContext": when(19, json!({ "runAsUser": number })),
        });
        let labels = json!({ "app": name });
        let ports = json!([{ "name": "a", "port": 80, "targetPort": when(20, json!(number)) }, when(21, json!({ "name": "b", "port": 81 }))]);
        let mut objects = json!([
            { "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": entries },
            { "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": entries },
            { "apiVersion": "example.com/v1", "kind": "Sample", "metadata": metadata, "spec": { "fixed": 1, "nested": when(22, entries.clone()), "list": when(9, json!([text])) } },
            { "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "type": when(23, json!("NodePort")), "selector": labels, "ports": ports } },
            { "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {
                "replicas": 0, "strategy": when(24, strategy), "minReadySeconds": when(25, json!(number)),
                "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": pod },
            } },
        ]);
        remove_nulls(&mut objects);
        serde_json::from_value(objects).unwrap()
    }
}

fn write_manifest<'a>(lab: &Lab, file: &str, groups: impl IntoIterator<Item = &'a Group>) {
    let items: Vec<_> = groups.into_iter().flat_map(Group::generate_objects).collect();
    lab.write_file(file, &json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string());
}

/// Runs kubectl, and returns the objects that it prints, without what differs between any two copies.
fn list_comparable_objects(lab: &Lab, arguments: &str) -> Vec<Value> {
    let output = lab.run_kubectl(&format!("{arguments} -f edited.json -o json")).assert_success().stdout;
    // `get` prints a list, and `create` one document for each object.
    let documents = serde_json::Deserializer::from_str(&output).into_iter::<Value>().map(Result::unwrap);
    let mut objects: Vec<_> = documents
        .flat_map(|document| document["items"].as_array().cloned().unwrap_or(vec![document]))
        .collect();
    for object in &mut objects {
        let metadata = object["metadata"].take();
        let select_own = |field: &str| {
            let entries = metadata[field].as_object().into_iter().flatten();
            entries
                .filter(|(key, _)| !key.starts_with("kprov/") && !key.starts_with("deployment."))
                .collect::<std::collections::BTreeMap<_, _>>()
        };
        object["metadata"] = json!([metadata["name"], select_own("labels"), select_own("annotations")]);
        for pointer in [
            "/status",
            "/spec/clusterIP",
            "/spec/clusterIPs",
            "/spec/ports/0/nodePort",
            "/spec/ports/1/nodePort",
        ] {
            object.pointer_mut(pointer).map(Value::take);
        }
        remove_nulls(object);
    }
    objects
}

pub fn edited_objects_equal_those_of_a_fresh_apply(lab: &Lab) {
    let mut rng =
        fastrand::Rng::with_seed(std::env::var("KPROV_EDIT_SEED").map_or(SEED, |seed| seed.parse().unwrap()));
    let namespaces = ["edited", "fresh"]
        .map(|name| format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}\n"));
    let crd = format_crd(
        "Sample",
        "Namespaced",
        "{spec: {type: object, x-kubernetes-preserve-unknown-fields: true}}",
    );
    lab.apply_manifest(&(namespaces.concat() + &crd)).assert_success();
    lab.run_kubectl("wait --for condition=Established crd/samples.example.com").assert_success();
    let mut groups: Vec<_> = (0..GROUP_COUNT)
        .map(|index| Group { index, features: std::array::from_fn(|_| rng.bool()), revision: 0 })
        .collect();
    // kprov takes over all but the last two groups from kubectl.
    for (group, flags) in groups.iter().zip(MANUAL_FLAGS) {
        write_manifest(lab, "manual.json", [group]);
        lab.run_kubectl(&format!("-n edited apply -f manual.json {flags}")).assert_success();
        lab.run_kubectl("-n edited label -f manual.json kprov/set=addon.edited").assert_success();
    }
    write_manifest(lab, "edited.json", &groups);
    set_addons(lab, "[[addons]]\nname = 'edited'\nnamespace = 'edited'\nmanifests = ['edited.json']\n");

    for round in 0..ROUND_COUNT {
        lab.deploy();
        let (actual, expected) = (
            list_comparable_objects(lab, "-n edited get"),
            list_comparable_objects(lab, "-n fresh create --dry-run=server"),
        );
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().zip(&expected) {
            assert!(actual == expected, "round {round}\n  actual: {actual}\nexpected: {expected}");
        }
        assert_plan_is_empty(lab);

        rng.shuffle(&mut groups);
        write_manifest(lab, "manual.json", &[0, 1].map(|index| Group { revision: 100, ..groups[index] }));
        lab.run_kubectl(&format!("-n edited apply -f manual.json {}", rng.choice(MANUAL_FLAGS).unwrap()))
            .assert_success();
        for group in &mut groups {
            group.features.iter_mut().for_each(|feature| *feature ^= rng.u8(0..3) == 0);
            group.revision += rng.u32(0..2);
        }
        write_manifest(lab, "edited.json", &groups);
    }
}
