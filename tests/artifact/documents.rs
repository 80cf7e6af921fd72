//! Add-ons' manifests and charts, from a web server, a chart repository and a real registry.

use std::process::Command;

use kprov::{artifact::fetch_documents, client::kustomize, role::AddonDefinitions};

use super::{
    upstream::{PASSWORD, USER, get_test_bundle},
    *,
};

/// Runs the test bundle's `helm` in `directory`, and asserts that it succeeds.
fn run_helm(directory: &Path, arguments: &str) {
    let index: serde_json::Value =
        serde_json::from_slice(&fs::read(get_test_bundle().join("bundle.json")).unwrap()).unwrap();
    let entry = index["artifacts"].as_array().unwrap().iter().find(|entry| entry["name"] == "helm").unwrap();
    let script = format!("[ -e helm ] || install \"$0\" helm; ./helm {arguments}");
    let blob = get_test_bundle().join("blobs/sha256").join(entry["files"][0]["sha256"].as_str().unwrap());
    let output = Command::new("sh")
        .args(["-ec", &script])
        .arg(blob)
        .current_dir(directory)
        .env("HOME", directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn manifests_and_charts_are_pinned_cached_and_bundled() {
    let (upstream, _) = start_small_upstream();
    let (web, registry, charts) =
        (upstream.web.url(), upstream.registry.host(), upstream.web.root().join("charts"));
    fs::create_dir(&charts).unwrap();
    fs::write(charts.join("one.yaml"), "{apiVersion: v1, kind: ConfigMap, metadata: {name: one}}").unwrap();
    run_helm(&charts, concat!("package ", env!("CARGO_MANIFEST_DIR"), "/tests/cluster/chart"));
    run_helm(&charts, "repo index .");
    run_helm(
        &charts,
        &format!(
            "push notes-1.0.0.tgz oci://{registry}/charts --plain-http --username {USER} --password {PASSWORD}"
        ),
    );
    fs::write(charts.join("two.yaml"), "{apiVersion: v1, kind: ConfigMap, metadata: {name: two}}").unwrap();
    let overlay = tempfile::tempdir().unwrap();
    let kustomization = format!("namePrefix: built-\nresources: ['{web}/charts/two.yaml']\n");
    fs::write(overlay.path().join("kustomization.yaml"), kustomization).unwrap();
    let overlay_path = overlay.path().display();
    let addons = format!(
        "[[addons]]\nname = 'plain'\nmanifests = ['{web}/charts/one.yaml?token=hunter2']\n\
         [[addons]]\nname = 'built'\nmanifests = ['{overlay_path}']\n\
         [[addons]]\nname = 'listed'\nchart = 'notes'\nrepository = '{web}/charts/'\nversion = '1.0.0'\n\
         [[addons]]\nname = 'pushed'\nchart = 'oci://docker.io/charts/notes'\nversion = '1.0.0'\n"
    );
    let directory = tempfile::tempdir().unwrap();
    let (cache, lock_file, bundle) = (
        directory.path().join("cache"),
        directory.path().join("inventory.lock"),
        directory.path().join("bundle"),
    );
    let (mut cluster, secrets) =
        Workspace::new(upstream.build_inventory_tables() + &addons).parse_inventory();
    cluster.artifacts.components.remove("helm");
    let remotes = AddonDefinitions::from_cluster(&cluster).unwrap().list_remotes();
    let build_request = |cluster| ArtifactRequest {
        cluster,
        arches: [Arch::Amd64].into(),
        installed: &[],
        secrets: &secrets,
        cache_dir: &cache,
        lock_file: &lock_file,
    };

    let documents = fetch_documents(&build_request(&cluster), &remotes).await.unwrap();
    let chart_archive = fs::read(charts.join("notes-1.0.0.tgz")).unwrap();
    assert_eq!(documents.values().filter(|bytes| ***bytes == chart_archive).count(), 2);
    assert_eq!(
        AddonDefinitions::from_cluster(&cluster)
            .unwrap()
            .load(&documents, &Default::default(), &BTreeSet::new())
            .unwrap()
            .len(),
        3
    );
    let mut store = ArtifactStore::resolve(build_request(&cluster)).await.unwrap();
    store.documents = Some(documents.clone());
    store.write_lock_file().unwrap();
    store.write_bundle(&bundle, &|_, _, _| {}).await.unwrap();
    assert!(!fs::read_to_string(&lock_file).unwrap().contains("hunter2"));

    fs::write(charts.join("one.yaml"), "replaced").unwrap();
    assert_eq!(fetch_documents(&build_request(&cluster), &remotes).await.unwrap(), documents);
    fs::remove_dir_all(&cache).unwrap();
    assert!(
        fetch_documents(&build_request(&cluster), &remotes)
            .await
            .unwrap_err()
            .reason
            .contains("does not match its digest in the lock file")
    );
    drop(upstream);
    let mut offline = cluster.clone();
    offline.artifacts.bundle = Some(bundle);
    assert_eq!(fetch_documents(&build_request(&offline), &remotes).await.unwrap(), documents);

    // The kustomization builds from the bundled copy of its remote file.
    let kustomization = &cluster.kustomizations[overlay.path()];
    let downloads = kustomization.urls.iter().map(|(path, url)| (path, &documents[url][..]));
    let workspace =
        kustomize::Workspace::create(&cache, Some(&get_test_bundle().join("tools/kubectl"))).unwrap();
    let output = String::from_utf8(workspace.build(kustomization, downloads).await.unwrap()).unwrap();
    assert!(output.contains("name: built-two"), "{output}");
}
