//! Pulls from a real registry that requires bearer tokens, as Docker Hub does.

use super::{
    upstream::{PASSWORD, PUBLIC_REPOSITORY, Registry, TokenService, USER},
    *,
};

const PRIVATE_REPOSITORY: &str = "library/traefik";

struct Fixture {
    tokens: TokenService,
    registry: Registry,
    upstream: Upstream,
}

impl Fixture {
    async fn start() -> Self {
        let upstream = Upstream::start_with_tls(create_small_bundle().path());
        let tokens = TokenService::start().await;
        Self { registry: upstream.start_token_registry(&tokens), tokens, upstream }
    }

    /// Resolves and pulls an image of `repository`, anonymously if `password` is `None`.
    async fn pull_image(&self, repository: &str, password: Option<&str>) -> Result<()> {
        let (host, mut workspace) =
            (self.registry.host(), Workspace::new(self.upstream.build_inventory_tables()));
        let tag = if repository == PRIVATE_REPOSITORY { "v1.9.3" } else { "1.9.3" };
        let name = format!("{host}/{repository}:{tag}");
        workspace.add_artifacts_setting(&format!("images = ['{name}']"));
        if let Some(password) = password {
            fs::write(workspace.dir.path().join("password"), password).unwrap();
            workspace.tables +=
                &format!("[registries.'{host}']\nusername = '{USER}'\npassword = {{ file = 'password' }}\n");
        }
        let store = workspace.resolve().await?;
        let archive = read_verified(&fetch_files(&store, &name).await?[0]);
        assert!(
            upstream::untar(&archive)
                .contains_key(&format!("blobs/sha256/{}", get_amd64_artifact(&store, &name).digest))
        );
        Ok(())
    }
}

#[tokio::test]
async fn one_token_serves_all_requests_for_a_repository() {
    let fixture = Fixture::start().await;
    for (repository, password) in [(PUBLIC_REPOSITORY, None), (PRIVATE_REPOSITORY, Some(PASSWORD))] {
        fixture.pull_image(repository, password).await.unwrap();
        assert_eq!(fixture.tokens.count_requests(repository), 1);
    }
}

#[tokio::test]
async fn wrong_or_missing_credentials_are_reported_without_backoff() {
    for password in [Some("hunter2"), None] {
        let fixture = Fixture::start().await;
        let error = fixture.pull_image(PRIVATE_REPOSITORY, password).await.unwrap_err();
        assert_error_contains(
            &error,
            "not authorized to pull",
            &format!("[registries.\"{}\"]", fixture.registry.host()),
        );
        assert!(!error.is_transient && !format!("{error:?}").contains("hunter2"));
        assert_eq!(fixture.tokens.count_requests(PRIVATE_REPOSITORY), 2);
    }
}

#[tokio::test]
async fn a_token_that_the_registry_rejects_is_replaced() {
    let fixture = Fixture::start().await;
    fixture.tokens.queue_responses(1, 200, r#"{"token": "revoked"}"#);
    fixture.pull_image(PRIVATE_REPOSITORY, Some(PASSWORD)).await.unwrap();
    assert_eq!(fixture.tokens.count_requests(PRIVATE_REPOSITORY), 2);
}

#[tokio::test]
async fn an_overloaded_token_service_is_retried() {
    let fixture = Fixture::start().await;
    fixture.tokens.queue_responses(2, 502, "<html>Bad Gateway</html>");
    fixture.tokens.queue_responses(2, 429, r#"{"errors": [{"code": "TOOMANYREQUESTS"}]}"#);
    fixture.pull_image(PRIVATE_REPOSITORY, Some(PASSWORD)).await.unwrap();
    assert_eq!(fixture.tokens.count_requests(PRIVATE_REPOSITORY), 5);

    fixture.tokens.queue_responses(100, 503, "");
    let error = fixture.pull_image(PUBLIC_REPOSITORY, None).await.unwrap_err();
    assert_error_contains(&error, "issued no token", "try again later");
}

#[tokio::test]
async fn an_unreachable_token_service_is_reported() {
    let mut fixture = Fixture::start().await;
    fixture.tokens.stop().await;
    let error = fixture.pull_image(PUBLIC_REPOSITORY, None).await.unwrap_err();
    assert_error_contains(
        &error,
        &format!("cannot reach the token service {}", fixture.tokens.url()),
        "network",
    );
    assert!(error.is_transient);
}
