//! A token service on a loopback port. It issues the signed bearer tokens that `docker-registry` verifies.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    time::SystemTime,
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use axum::{
    Router,
    extract::{Query, State},
    http::{HeaderMap, StatusCode, header::AUTHORIZATION},
    routing::get,
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::json;
use tokio::{net::TcpListener, task::JoinHandle};

use super::{PASSWORD, USER};

pub const ISSUER: &str = "test-issuer";
/// The only repository that an anonymous token grants access to.
pub const PUBLIC_REPOSITORY: &str = "library/busybox";

struct Issuer {
    key: EcdsaKeyPair,
    certificate: rcgen::Certificate,
    queued_responses: Mutex<VecDeque<(u16, String)>>,
    requested_scopes: Mutex<Vec<String>>,
}

/// Runs on the caller's tokio runtime until it is stopped or dropped.
pub struct TokenService {
    issuer: Arc<Issuer>,
    url: String,
    server: JoinHandle<()>,
}

impl TokenService {
    pub async fn start() -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let issuer = Arc::new(Issuer {
            certificate: rcgen::CertificateParams::default().self_signed(&key).unwrap(),
            key: EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der()).unwrap(),
            queued_responses: Mutex::default(),
            requested_scopes: Mutex::default(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/token", listener.local_addr().unwrap());
        let router = Router::new().route("/token", get(issue_token)).with_state(issuer.clone());
        Self { issuer, url, server: tokio::spawn(async { axum::serve(listener, router).await.unwrap() }) }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn certificate_pem(&self) -> String {
        self.issuer.certificate.pem()
    }

    /// Responds to the next `count` requests with `status` and `body`.
    pub fn queue_responses(&self, count: usize, status: u16, body: &str) {
        self.issuer.queued_responses.lock().unwrap().extend(vec![(status, body.to_owned()); count]);
    }

    /// Counts the token requests for pulling `repository`.
    pub fn count_requests(&self, repository: &str) -> usize {
        let expected = format!("repository:{repository}:pull");
        self.issuer.requested_scopes.lock().unwrap().iter().filter(|scope| **scope == expected).count()
    }

    /// Closes the listening port.
    pub async fn stop(&mut self) {
        self.server.abort();
        (&mut self.server).await.unwrap_err();
    }
}

impl Drop for TokenService {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn issue_token(
    State(issuer): State<Arc<Issuer>>,
    Query(query): Query<BTreeMap<String, String>>,
    headers: HeaderMap,
) -> (StatusCode, String) {
    issuer.requested_scopes.lock().unwrap().push(query["scope"].clone());
    if let Some((status, body)) = issuer.queued_responses.lock().unwrap().pop_front() {
        return (StatusCode::from_u16(status).unwrap(), body);
    }
    let repository = query["scope"].split(':').nth(1).unwrap();
    let expected_credentials = format!("Basic {}", STANDARD.encode(format!("{USER}:{PASSWORD}")));
    let may_pull = match headers.get(AUTHORIZATION) {
        None => repository == PUBLIC_REPOSITORY,
        Some(credentials) if *credentials == expected_credentials => true,
        Some(_) => return (StatusCode::UNAUTHORIZED, json!({ "details": "incorrect password" }).to_string()),
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let actions: &[&str] = if may_pull { &["pull"] } else { &[] };
    let header = json!({ "typ": "JWT", "alg": "ES256", "x5c": [STANDARD.encode(issuer.certificate.der())] });
    let claims = json!({
        "iss": ISSUER, "aud": query["service"], "nbf": now, "exp": now + 300,
        "access": [{ "type": "repository", "name": repository, "actions": actions }],
    });
    let payload = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = issuer.key.sign(&SystemRandom::new(), payload.as_bytes()).unwrap();
    (
        StatusCode::OK,
        json!({ "token": format!("{payload}.{}", URL_SAFE_NO_PAD.encode(signature)) }).to_string(),
    )
}
