//! Add-ons that are Helm charts. The steps edit one chart, `store`.

use serde_json::json;

use super::{
    assert_plan_is_empty, format_autoscaler, format_crd, format_deployment, get_object, plan_and_deploy,
    read_journals, set_addons,
};
use crate::{
    lab::{Lab, find_cluster_row},
    subprocess::wait_until,
};

const ADDON_TABLE: &str = "[[addons]]\nname = 'store'\nnamespace = 'store'\nchart = 'store'\n\
    values = ['store.yaml', { edition = 'first' }]\nsecret_values = { database.login = { file = 'login' } }\n";
const CONFIGURATION_TEMPLATE: &str = "
apiVersion: v1
kind: ConfigMap
metadata:
  name: store
  labels:
    tier: first
    tier: second
data:
  edition: {{ .Values.edition }}
  region: {{ .Values.region }}
  connection: host=db login={{ .Values.database.login }}
  API_KEY: hush-{{ .Values.edition }}
---
apiVersion: v1
kind: Secret
metadata: { name: store }
stringData: { kept: hush-kept, dropped: hush-dropped }
---
{apiVersion: example.com/v1, kind: Shelf, metadata: {name: top}}
";
const HOOK_ANNOTATION: &str = "annotations: {helm.sh/hook: pre-upgrade}";

fn write_template(lab: &Lab, name: &str, yaml: &str) {
    lab.write_file(&format!("store/templates/{name}.yaml"), yaml);
}

pub fn a_first_plan_lists_objects_and_rejections(lab: &Lab) {
    lab.write_file("store/Chart.yaml", "{apiVersion: v2, name: store, version: 1.0.0}");
    lab.write_file("store/crds/shelf.yaml", &format_crd("Shelf", "Cluster", "{}"));
    lab.write_file("store.yaml", "edition: overridden\nregion: north\n");
    write_template(lab, "configuration", CONFIGURATION_TEMPLATE);
    let variable = "env: [{name: DB_PASSWORD, value: 'hush-{{ .Values.edition }}'}],";
    write_template(lab, "workload", &format_deployment("store", "replicas: 1,", "", variable));
    write_template(
        lab,
        "policy",
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed}, spec: {podSelector: {} } }",
    );
    set_addons(lab, ADDON_TABLE);
    lab.run_kprov("plan lab.toml").assert_exit_status(1).assert_contains("takes `database.login` from");
    lab.write_file("login", "hush-login-one\n");

    let files_before = lab.snapshot_files("m1");
    lab.run_kprov("plan lab.toml")
        .assert_exit_status(1)
        .assert_contains("create CustomResourceDefinition shelfs.example.com\n")
        .assert_contains("create Shelf top\n")
        .assert_contains("create Deployment store/store\n")
        .assert_contains("+  edition: first")
        .assert_contains("+  region: north")
        .assert_contains("NetworkPolicy store/closed is rejected")
        .assert_not_contains("hush");
    assert_eq!(lab.snapshot_files("m1"), files_before);
    let result = lab
        .run_kprov("deploy lab.toml --json")
        .assert_exit_status(1)
        .assert_contains("NetworkPolicy store/closed is rejected");
    assert_eq!(find_cluster_row(&result.json(), "store")["changed"], false);
    lab.run_kubectl("get namespaces,crds")
        .assert_success()
        .assert_not_contains("store")
        .assert_not_contains("shelf");

    write_template(lab, "policy", "");
    plan_and_deploy(lab);
    let config_map = get_object(lab, "-n store configmap store");
    assert_eq!(
        (&config_map["metadata"]["labels"]["tier"], &config_map["data"]["connection"]),
        (&json!("second"), &json!("host=db login=hush-login-one"))
    );
}

pub fn an_upgrade_applies_crds_and_hides_secrets(lab: &Lab) {
    lab.write_file("login", "hush-login-two\n");
    plan_and_deploy(lab).assert_contains("+  connection: host=db login=[hidden]").assert_not_contains("hush");
    assert_eq!(
        get_object(lab, "-n store configmap store")["data"]["connection"],
        "host=db login=hush-login-two"
    );

    lab.write_file("store/crds/shelf.yaml", &format_crd("Shelf", "Cluster", "{height: {type: integer}}"));
    lab.replace_in_file("store/templates/configuration.yaml", "{name: top}", "{name: top}, height: 2");
    lab.replace_in_file("store/templates/configuration.yaml", ", dropped: hush-dropped", "");
    lab.replace_in_file(
        "store/templates/workload.yaml",
        "replicas: 1,",
        "replicas: 1, strategy: {type: Recreate},",
    );
    // The old secret must stay hidden although the inventory no longer names it.
    set_addons(
        lab,
        &ADDON_TABLE
            .replace("secret_values", "# secret_values")
            .replace("'first'", "'second', database.login = 'guest'"),
    );
    lab.run_kprov("plan lab.toml -o plan.json").assert_success();
    let plan = plan_and_deploy(lab)
        .assert_contains("update CustomResourceDefinition shelfs.example.com")
        .assert_contains("height:");
    lab.run_kprov("diagnose lab.toml -o diagnostics.tar.gz").assert_success();
    let diagnostics = crate::subprocess::run_command(
        std::process::Command::new("tar").arg("-xOf").arg(lab.path("diagnostics.tar.gz")),
    );
    for text in [
        plan.combined_output(),
        lab.read_file("plan.json"),
        read_journals(lab),
        diagnostics.assert_success().stdout,
    ] {
        assert!(!text.contains("hush") && !text.contains("aHVzaC"), "{text}");
    }
    assert_eq!(get_object(lab, "shelf top")["height"], 2);
    assert_eq!(get_object(lab, "-n store secret store")["data"], json!({ "kept": "aHVzaC1rZXB0" }));
    assert_eq!(
        get_object(lab, "-n store deployment store")["spec"]["strategy"],
        json!({ "type": "Recreate" })
    );
}

pub fn drift_is_repaired_and_controllers_keep_their_fields(lab: &Lab) {
    let list_revisions =
        || lab.run_kubectl("-n store get secrets -l owner=helm -o name").assert_success().stdout;
    let revisions_before = list_revisions();
    lab.run_kubectl("-n store patch configmap store -p '{\"data\":{\"region\":\"defaced\"}}'")
        .assert_success();
    plan_and_deploy(lab).assert_contains("-  region: defaced").assert_not_contains("hush");
    assert_eq!(get_object(lab, "-n store configmap store")["data"]["region"], "north");
    assert_eq!(list_revisions(), revisions_before);

    lab.write_file("autoscaler.yaml", &format_autoscaler("store"));
    lab.run_kubectl("-n store apply -f autoscaler.yaml").assert_success();
    wait_until("the autoscaler has scaled up", || {
        get_object(lab, "-n store deployment store")["spec"]["replicas"] == 2
    });
    assert_plan_is_empty(lab);
    let get_generation = || get_object(lab, "-n store deployment store")["metadata"]["generation"].take();
    let generation_before = get_generation();
    lab.replace_in_file("store.yaml", "north", "south");
    plan_and_deploy(lab).assert_not_contains("Deployment");
    assert_eq!(get_object(lab, "-n store configmap store")["data"]["region"], "south");
    assert_eq!(get_generation(), generation_before);
}

pub fn a_timeout_names_the_pod_of_the_hook(lab: &Lab) {
    let pod =
        "{restartPolicy: Never, containers: [{name: main, image: example.com/none, imagePullPolicy: Never}]}";
    let job = format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: migrate, {HOOK_ANNOTATION} }}, spec: {{template: {{spec: {pod} }} }} }}"
    );
    write_template(lab, "hook", &job);
    lab.append_to_inventory("timeout = '20s'\n");
    let result = lab.run_kprov("deploy lab.toml --json").assert_exit_status(1).json();
    let row = find_cluster_row(&result, "store").to_string();
    assert!(
        row.contains("within its `timeout`: the hook Job store/migrate") && row.contains("ErrImageNeverPull"),
        "{row}"
    );

    set_addons(lab, "");
    lab.run_kprov("remove lab.toml --addon store --yes").assert_success();
    lab.run_kubectl("-n store get deployments,shelfs,secrets -o name")
        .assert_success()
        .assert_not_contains("/");
    get_object(lab, "crd shelfs.example.com");
}
