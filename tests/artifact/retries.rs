//! Requests that a server answers with 429 or 5xx, or with a closed connection.

use std::time::{Duration, Instant};

use kprov::{artifact::fetch_documents, resource::addon::RemoteSource};

use super::{upstream::Fault, *};

fn build_overload_fault(status: u16, request_count: usize, retry_after_seconds: Option<u64>) -> Fault {
    Fault::Overloaded { status, request_count, retry_after_seconds }
}

#[tokio::test]
async fn a_checksum_lookup_and_a_download_are_retried() {
    let (upstream, workspace) = start_small_upstream();
    upstream.web.inject_fault("kubelet.sha256", build_overload_fault(502, 2, None));
    let store = workspace.resolve().await.unwrap();
    upstream.web.inject_fault("kubelet", build_overload_fault(429, 1, None));
    assert!(
        read_verified(&fetch_files(&store, "kubelet").await.unwrap()[0])
            == build_fake_binary("kubelet", Arch::Amd64)
    );
    assert_eq!(
        ["kubelet.sha256", "kubelet"].map(|file| upstream.web.get_request_offsets(file).len()),
        [3, 2]
    );
}

#[tokio::test]
async fn a_document_is_retried_no_earlier_than_retry_after() {
    let (upstream, workspace) = start_small_upstream();
    fs::write(upstream.web.root().join("addon.yaml"), "contents").unwrap();
    upstream.web.inject_fault("addon.yaml", build_overload_fault(429, 1, Some(3)));
    let (cluster, secrets) = &workspace.parse_inventory();
    let request = ArtifactRequest {
        cluster,
        arches: workspace.arches.clone(),
        installed: &[],
        secrets,
        cache_dir: &workspace.cache,
        lock_file: &workspace.lock_file_path(),
    };
    let remote = RemoteSource::Url(format!("{}/addon.yaml", upstream.web.url()));
    let (key, start_time) = (remote.to_key(), Instant::now());
    assert_eq!(*fetch_documents(&request, &[remote]).await.unwrap()[&key], *b"contents");
    assert!(start_time.elapsed() >= Duration::from_secs(3));
    assert_eq!(upstream.web.get_request_offsets("addon.yaml").len(), 2);
}

#[tokio::test]
async fn retries_are_bounded_and_skip_other_statuses() {
    for (fault, expected_reason, expected_fix, expected_request_count) in [
        (Fault::Status(503), "answered 503", "try again later", 4),
        (Fault::Disconnect(100), "cannot reach", "network", 11),
        (Fault::Status(403), "answered 403", "credentials in the mirror's URL", 1),
        (build_overload_fault(429, 1, Some(3600)), "Retry-After: 3600", "try again in 3600 s", 1),
    ] {
        let (upstream, workspace) = start_small_upstream();
        upstream.web.inject_fault("kubelet.sha256", fault);
        assert_error_contains(&workspace.expect_resolve_error().await, expected_reason, expected_fix);
        assert_eq!(upstream.web.get_request_offsets("kubelet.sha256").len(), expected_request_count);
    }
}

#[tokio::test]
async fn registry_manifest_and_blob_requests_are_retried() {
    // The web server acts as the registry, because `docker-registry` cannot inject faults.
    let upstream = Upstream::start_with_tls(create_small_bundle().path());
    let (web, archive) = (&upstream.web, build_image("app", Arch::Amd64));
    let files = upstream::untar(&archive);
    let repository = web.root().join("v2/app");
    for directory in ["blobs", "manifests"] {
        fs::create_dir_all(repository.join(directory)).unwrap();
        for contents in files.values() {
            fs::write(repository.join(format!("{directory}/sha256:{}", Digest::compute(contents))), contents)
                .unwrap();
        }
    }
    let parse_json = |bytes| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    let digest = parse_json(files["index.json"])["manifests"][0]["digest"].as_str().unwrap().to_owned();
    let manifest = files[&format!("blobs/{}", digest.replace(':', "/"))];
    fs::write(repository.join("manifests/1"), manifest).unwrap();
    let layer_digest = parse_json(manifest)["layers"][0]["digest"].as_str().unwrap().to_owned();
    let name = web.url().replace("https://", "") + "/app:1";
    let mut workspace = Workspace::new(upstream.build_inventory_tables());
    workspace.add_artifacts_setting(&format!("images = ['{name}']"));

    web.inject_fault("manifests/1", build_overload_fault(429, 1, None));
    let store = workspace.resolve().await.unwrap();
    web.inject_fault(&layer_digest, build_overload_fault(502, 1, None));
    let pulled_archive = read_verified(&fetch_files(&store, &name).await.unwrap()[0]);
    assert!(
        upstream::untar(&pulled_archive).contains_key(&format!("blobs/{}", layer_digest.replace(':', "/")))
    );
    assert_eq!(["manifests/1", &layer_digest].map(|path| web.get_request_offsets(path).len()), [2, 2]);

    web.inject_fault("manifests/1", Fault::Status(503));
    assert_error_contains(&workspace.expect_resolve_error().await, "status 503", "try again later");
    assert_eq!(web.get_request_offsets("manifests/1").len(), 2 + 4);

    web.inject_fault("manifests/1", Fault::Disconnect(6 + 2));
    workspace.resolve().await.unwrap();
    assert_eq!(web.get_request_offsets("manifests/1").len(), 6 + 3);
}
