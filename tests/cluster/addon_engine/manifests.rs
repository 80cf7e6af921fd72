//! Add-ons that consist of manifests.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{
    assert_plan_is_empty, format_autoscaler, format_crd, format_deployment, get_object, plan_and_deploy,
    read_journals, set_addons, set_manifest_addon,
};
use crate::{
    lab::{Lab, find_cluster_row, get_busybox_image},
    subprocess::wait_until,
};

pub fn a_configuration_file_has_a_redacted_diff(lab: &Lab) {
    lab.replace_in_file("settings.yaml", "level: 1\ntoken: hush-one", "level: 2\ntoken: hush-two");
    lab.write_file("other.csv", "hush-two\n");
    lab.run_kprov("plan lab.toml")
        .assert_success()
        .assert_contains("+level: 2")
        .assert_contains("+token:")
        .assert_contains("/etc/kubernetes/other.csv")
        .assert_not_contains("hush");
    lab.write_file("settings.yaml", super::SETTINGS_FILE);
    lab.write_file("other.csv", "hush-one\n");
}

pub fn a_field_that_leaves_a_manifest_leaves_the_object(lab: &Lab) {
    let format_secret = |name: &str, keys: &str| {
        let labels = "labels: {kprov/set: addon.fields}";
        format!(
            "---\n{{apiVersion: v1, kind: Secret, metadata: {{name: {name}, {labels}}}, stringData: {{{keys}}}}}\n"
        )
    };
    let apply_with = |flags: &str, yaml: &str| {
        lab.write_file("earlier.yaml", yaml);
        lab.run_kubectl(&format!("apply -f earlier.yaml {flags}")).assert_success();
    };
    let (both_keys, one_key) = ("kept: hush-one, dropped: hush-two", "kept: hush-one");
    apply_with("", &format_secret("client-side", both_keys));
    apply_with("--server-side", &format_secret("server-side", both_keys));
    // The released version applied `stringData` as it is, which left a dropped key without an owner.
    for keys in [both_keys, one_key] {
        apply_with("--server-side --field-manager kprov", &format_secret("released", keys));
    }
    let format_manifest = |keys: &str, deployment: String| {
        let secrets = ["own", "edited", "client-side", "server-side"].map(|name| format_secret(name, keys));
        secrets.concat() + &format_secret("released", one_key) + &deployment
    };
    let variable = "env: [{name: DB_PASSWORD, value: hush-one}],";
    let deployment = format_deployment("fields", "replicas: 0,", "serviceAccountName: admin,", variable);
    set_manifest_addon(lab, "fields", &format_manifest(both_keys, deployment));
    plan_and_deploy(lab).assert_not_contains("hush");

    lab.run_kubectl(
        "patch secret edited -p '{\"stringData\":{\"dropped\":\"hush-three\",\"manual\":\"a\"}}'",
    )
    .assert_success();
    let deployment = format_deployment(
        "fields",
        "replicas: 0, strategy: {type: Recreate},",
        "",
        &variable.replace("one", "two"),
    );
    lab.write_file("fields.yaml", &format_manifest(one_key, deployment));
    lab.run_kprov("plan lab.toml -o plan.json").assert_success();
    let plan = plan_and_deploy(lab).assert_contains("-  dropped:").assert_contains("+    type: Recreate");
    for text in [plan.combined_output(), lab.read_file("plan.json"), read_journals(lab)] {
        assert!(!text.contains("hush") && !text.contains("aHVzaC"), "{text}");
    }
    for name in ["own", "client-side", "server-side", "released"] {
        let secret = get_object(lab, &format!("secret {name}"));
        assert_eq!(secret["data"], json!({ "kept": "aHVzaC1vbmU=" }), "{name}");
        assert!(!secret.to_string().contains("hush-two"), "{secret}");
    }
    assert_eq!(get_object(lab, "secret edited")["data"], json!({ "kept": "aHVzaC1vbmU=", "manual": "YQ==" }));
    let spec = get_object(lab, "deployment fields")["spec"].take();
    assert_eq!(
        (&spec["strategy"], &spec["template"]["spec"]["serviceAccountName"]),
        (&json!({ "type": "Recreate" }), &json!(null))
    );
}

fn format_webhook(name: &str, resource: &str, client_fields: &str) -> String {
    format!(
        "---\n{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {{name: {name}}}, \
         webhooks: [{{name: a.example.com, sideEffects: None, admissionReviewVersions: [v1], timeoutSeconds: 2, \
         clientConfig: {{{client_fields} service: {{name: {name}, namespace: default}}}}, \
         rules: [{{apiGroups: [example.com], apiVersions: [v1], operations: [CREATE], resources: [{resource}]}}]}}]}}\n"
    )
}

pub fn controllers_keep_their_fields(lab: &Lab) {
    let manifest = format_deployment("scaled", "replicas: 1,", "", "env: [{name: EDITION, value: first}],")
        + &format_deployment("fixed", "replicas: 0,", "", "")
        + &format_autoscaler("scaled")
        + &format_webhook("injected", "none", "caBundle: Cg==,")
        + "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: filled}, data: {address: '', note: ''}}\n";
    set_manifest_addon(lab, "controlled", &manifest);
    lab.deploy();
    wait_until("the autoscaler has scaled up", || {
        get_object(lab, "deployment scaled")["spec"]["replicas"] == 2
    });
    let ca_bundle =
        BASE64_STANDARD.encode(lab.run_shell("m1", "cat /etc/kubernetes/pki/ca.crt").assert_success().stdout);
    let patch =
        json!({ "webhooks": [{ "name": "a.example.com", "clientConfig": { "caBundle": ca_bundle } }] });
    lab.run_kubectl(&format!(
        "patch validatingwebhookconfiguration injected --field-manager injector -p '{patch}'"
    ))
    .assert_success();
    lab.run_kubectl("patch configmap filled --field-manager operator -p '{\"data\":{\"address\":\"a\"}}'")
        .assert_success();
    assert_plan_is_empty(lab);

    lab.run_kubectl("scale deployment fixed --replicas 1").assert_success();
    lab.run_kubectl("patch configmap filled -p '{\"data\":{\"note\":\"manual\"}}'").assert_success();
    lab.replace_in_file("controlled.yaml", "first", "second");
    lab.replace_in_file("controlled.yaml", "timeoutSeconds: 2", "timeoutSeconds: 3");
    plan_and_deploy(lab).assert_not_contains("-  replicas: 2").assert_not_contains("Cg==");
    let get_replica_counts = || {
        ["scaled", "fixed"]
            .map(|name| get_object(lab, &format!("deployment {name}"))["spec"]["replicas"].take())
    };
    assert_eq!(get_replica_counts(), [2, 0]);
    assert_eq!(get_object(lab, "configmap filled")["data"], json!({ "address": "a", "note": "" }));
    let webhook = get_object(lab, "validatingwebhookconfiguration injected")["webhooks"][0].take();
    assert_eq!(
        (&webhook["clientConfig"]["caBundle"], &webhook["timeoutSeconds"]),
        (&json!(ca_bundle), &json!(3))
    );

    // Without its autoscaler, the Deployment follows the manifest again.
    lab.replace_in_file("controlled.yaml", &format_autoscaler("scaled"), "");
    lab.replace_in_file("controlled.yaml", "replicas: 1", "replicas: 0");
    plan_and_deploy(lab);
    assert_eq!(get_replica_counts(), [0, 0]);
}

pub fn whatever_kubectl_accepts_is_applied(lab: &Lab) {
    const TOKEN_COUNT: usize = 30;
    let format_token = |index| {
        format!(
            "---\n{{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, \
             metadata: {{name: token-{index}, annotations: {{kubernetes.io/service-account.name: account-{index}}}}}}}\n"
        )
    };
    let format_account = |index| {
        format!("---\n{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: account-{index}}}}}\n")
    };
    let variables = "resources: null, env: [{name: A, value: first}, {name: A, value: second}],";
    let manifest = (0..TOKEN_COUNT)
        .map(format_token)
        .chain((0..TOKEN_COUNT).map(format_account))
        .collect::<String>()
        + &format_deployment("lenient", "replicas: 0,", "nodeSelector: null,", variables)
        + "---\n{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: 'read only?'}}\n"
        + "---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: lenient\n  labels:\n    a: first\n    a: second\n  \
           finalizers: [\n]\ndata:\n  9000: port\n  empty:\n  operator: =\n  text: \"a\nb\"\n";
    set_manifest_addon(lab, "lenient", &manifest);
    plan_and_deploy(lab);
    let config_map = get_object(lab, "configmap lenient");
    assert_eq!(config_map["metadata"]["labels"]["a"], "second");
    assert_eq!(config_map["data"], json!({ "9000": "port", "empty": "", "operator": "=", "text": "a b" }));
    get_object(lab, "role 'read only?'");
    wait_until("every Secret has a token", || {
        let secrets = get_object(lab, "secrets -l kprov/set=addon.lenient")["items"].take();
        secrets.as_array().unwrap().iter().filter(|secret| secret["data"]["token"].is_string()).count()
            == TOKEN_COUNT
    });

    lab.replace_in_file("lenient.yaml", "value: second", "value: third");
    plan_and_deploy(lab);
    let container = get_object(lab, "deployment lenient")["spec"]["template"]["spec"]["containers"][0].take();
    assert_eq!(
        container["env"],
        json!([{ "name": "A", "value": "first" }, { "name": "A", "value": "third" }])
    );
}

pub fn a_rejected_addon_is_reported_and_not_applied(lab: &Lab) {
    let manifest = "---\n{apiVersion: v1, kind: Namespace, metadata: {name: rejected}}\n\
        ---\n{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed, namespace: rejected}, spec: {podSelector: {}}}\n\
        ---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: typo, namespace: rejected}, dta: {}}\n\
        ---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: lost, namespace: nowhere}}\n\
        ---\n{apiVersion: example.com/v1, kind: Unknown, metadata: {name: a}}\n\
        ---\n{apiVersion: example.com/v1, kind: Zone, metadata: {name: north}}\n"
        .to_owned()
        + &format_crd("Zone", "Cluster", "{}")
        + &format_deployment("numeric", "", "", "env: [{name: TOKEN, value: 8675309}],");
    set_manifest_addon(lab, "rejected", &manifest);
    let plan = lab
        .run_kprov("plan lab.toml")
        .assert_exit_status(1)
        .assert_contains("create Namespace rejected\n")
        .assert_contains("create Zone north\n");
    let deploy = lab.run_kprov("deploy lab.toml --json").assert_exit_status(1);
    assert_eq!(find_cluster_row(&deploy.json(), "rejected")["changed"], false);
    for output in [plan, deploy] {
        output
            .assert_contains("rejected.yaml:4: NetworkPolicy rejected/closed is rejected")
            .assert_contains("rejected.yaml:6: the API server refused ConfigMap rejected/typo")
            .assert_contains("rejected.yaml:8: the API server refused ConfigMap nowhere/lost")
            .assert_contains("the cluster has no kind Unknown")
            .assert_contains("refused Deployment default/numeric")
            .assert_not_contains("no kind Zone")
            .assert_not_contains("8675309");
    }
    lab.run_kubectl("get namespaces,crds")
        .assert_success()
        .assert_not_contains("rejected")
        .assert_not_contains("zones");
}

pub fn a_timeout_names_the_pod_of_the_webhook(lab: &Lab) {
    let manifest = format_deployment("guard", "", "", "imagePullPolicy: Never,")
        .replace(&get_busybox_image(), "example.com/none")
        + "---\n{apiVersion: v1, kind: Service, metadata: {name: guard}, spec: {selector: {app: guard}, ports: [{port: 443}]}}\n"
        + &format_webhook("guard", "pools", "")
        + &format_crd("Pool", "Namespaced", "{}");
    lab.write_file("guard.yaml", &manifest);
    set_addons(lab, "[[addons]]\nname = 'guard'\nmanifests = ['guard.yaml']\ntimeout = '10s'\n");
    lab.run_kprov("deploy lab.toml")
        .assert_exit_status(1)
        .assert_contains("guard is not running: Deployment default/guard");
    wait_until("the pod has no image", || {
        lab.run_kubectl("get pods -l app=guard").stdout.contains("ErrImageNeverPull")
    });

    lab.write_file(
        "guard.yaml",
        &(manifest + "---\n{apiVersion: example.com/v1, kind: Pool, metadata: {name: first}}\n"),
    );
    let result = lab.run_kprov("deploy lab.toml --json").assert_exit_status(1).json();
    let cause = "refused Pool default/first: the webhook's pod is not ready: default/guard-";
    let row = find_cluster_row(&result, "guard").to_string();
    assert!(row.contains(cause) && row.contains("ErrImageNeverPull"), "{row}");
    assert!(read_journals(lab).lines().any(|line| line.contains("task_doing") && line.contains(cause)));
    lab.run_kprov("remove lab.toml --addon guard --yes").assert_success();
}

pub fn a_kustomization_is_built(lab: &Lab) {
    let overlay = "resources: [../../base]\nnamePrefix: prod-\npatches: [{path: patch.yaml}]\n\
        secretGenerator: [{name: login, envs: [.env], options: {disableNameSuffixHash: true}}]\n";
    for (path, text) in [
        ("site/base/kustomization.yaml", "resources: [page.yaml]\n"),
        (
            "site/base/page.yaml",
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: page}, data: {a: base, b: base}}",
        ),
        ("site/overlays/prod/kustomization.yaml", overlay),
        (
            "site/overlays/prod/patch.yaml",
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: page}, data: {b: prod}}",
        ),
        ("site/overlays/prod/.env", "word=hush-one\n"),
        ("site/overlays/prod/unlisted.yaml", "{"),
    ] {
        lab.write_file(path, text);
    }
    set_addons(lab, "[[addons]]\nname = 'site'\nmanifests = ['site/overlays/prod']\n");
    plan_and_deploy(lab).assert_contains("create Secret default/prod-login");
    assert_eq!(get_object(lab, "configmap prod-page")["data"], json!({ "a": "base", "b": "prod" }));

    lab.replace_in_file("site/base/page.yaml", "a: base", "a: second");
    lab.run_kprov("plan lab.toml -o plan.json").assert_success().assert_contains("+  a: second");
    lab.replace_in_file("site/base/page.yaml", "a: second", "a: third");
    lab.run_kprov("deploy lab.toml --plan plan.json")
        .assert_exit_status(1)
        .assert_contains("no longer those of the approved plan");
    lab.replace_in_file("site/overlays/prod/patch.yaml", "name: page", "name: other");
    lab.run_kprov("plan lab.toml")
        .assert_exit_status(1)
        .assert_contains("cannot build the kustomization")
        .assert_contains("other");
}
