//! Writes objects with server-side apply, and classifies the server's rejections.

use hyper::{Method, StatusCode};
use serde_json::Value;

use super::{
    https::HttpResponse,
    kubernetes::{JSON_CONTENT_TYPE, KubeClient, create_unknown_kind_error, require_success},
};
use crate::{
    k8s::{
        field_record::has_complete_field_record,
        object::{ObjectId, get_array_items},
        rejection::{NETWORK_POLICY_GUARD, Rejection, RejectionCause},
        update::{FieldManager, Update},
    },
    model::{Error, Redactor, Result},
};

const APPLY_CONTENT_TYPE: &str = "application/apply-patch+yaml";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    /// The server validates the request, and stores nothing.
    DryRun,
    Commit,
}

impl KubeClient {
    /// Applies one of kprov's own records, and returns the stored object.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        Ok(self.write(Method::PATCH, object, FieldManager::Kprov, WriteMode::Commit).await?)
    }

    /// Like [`Self::create_object`], for an object that is expected not to exist. Where it gives the same result,
    /// this sends a plain `POST`, which costs the server less than an apply.
    pub async fn create_new_object(
        &self,
        manifest: &Value,
        manager: FieldManager,
        mode: WriteMode,
    ) -> Result<Value, Rejection> {
        let body = manager.create_body(manifest);
        if manager == FieldManager::Kprov && (mode == WriteMode::DryRun || has_complete_field_record(&body)) {
            return self.write(Method::POST, &body, manager, mode).await;
        }
        self.apply_new_body(&body, manager, mode).await
    }

    /// Creates the object of `manifest`, and returns it.
    pub async fn create_object(
        &self,
        manifest: &Value,
        manager: FieldManager,
        mode: WriteMode,
    ) -> Result<Value, Rejection> {
        self.apply_new_body(&manager.create_body(manifest), manager, mode).await
    }

    /// Applies `body`, or posts it if it has duplicate list items.
    async fn apply_new_body(
        &self,
        body: &Value,
        manager: FieldManager,
        mode: WriteMode,
    ) -> Result<Value, Rejection> {
        match self.write(Method::PATCH, body, manager, mode).await {
            Err(Rejection { cause: RejectionCause::DuplicateListItem, .. })
                if manager == FieldManager::Kprov =>
            {
                self.write(Method::POST, body, manager, mode).await
            }
            result => result,
        }
    }

    /// Carries out `update`, and returns the updated object.
    pub async fn update_object(&self, update: &Update, mode: WriteMode) -> Result<Value, Rejection> {
        let (manager, ownership_patch) = (update.field_manager, update.to_ownership_patch());
        if let Some(patch) = ownership_patch.as_ref().filter(|_| mode == WriteMode::Commit) {
            self.patch(&update.id(), patch).await?;
        }
        let result = self.write(Method::PATCH, &update.to_body(), manager, mode).await;
        let needs_replacement = result.as_ref().is_err_and(|rejection| match rejection.cause {
            RejectionCause::DuplicateListItem => manager == FieldManager::Kprov,
            // A dry run cannot follow the ownership patch, so it still has the obsolete fields.
            RejectionCause::Invalid => mode == WriteMode::DryRun && ownership_patch.is_some(),
            _ => false,
        });
        if needs_replacement {
            self.write(Method::PUT, &update.to_replacement(), manager, mode).await
        } else {
            result
        }
    }

    /// Sends `object`. `PATCH` is a server-side apply that forces conflicts.
    async fn write(
        &self,
        method: Method,
        object: &Value,
        manager: FieldManager,
        mode: WriteMode,
    ) -> Result<Value, Rejection> {
        let id = ObjectId::from_object(object);
        let Some(path) = self.resolve_object_path(&id).await? else {
            return Err(Rejection {
                cause: RejectionCause::UnknownKind,
                error: create_unknown_kind_error(&id),
            });
        };
        let (path, content_type, force) = match method {
            Method::PATCH => (path.as_str(), APPLY_CONTENT_TYPE, "&force=true"),
            Method::POST => (path.rsplit_once('/').unwrap_or_default().0, JSON_CONTENT_TYPE, ""),
            _ => (path.as_str(), JSON_CONTENT_TYPE, ""),
        };
        let dry_run = if mode == WriteMode::DryRun { "&dryRun=All" } else { "" };
        let uri = format!("{path}?fieldManager={}&fieldValidation=Strict{force}{dry_run}", manager.as_str());
        let response = self.send_with_failover(method, &uri, Some((content_type, object))).await?;
        if response.status.is_success() {
            return Ok(response.body);
        }
        let cause = classify_rejection(&response);
        require_success(response, &id).map_err(|error| {
            // The server's message may quote any part of the object.
            let mut redactor = Redactor::default();
            redactor.add_credentials_of(object);
            let may_resolve = matches!(
                cause,
                RejectionCause::UnknownKind | RejectionCause::MissingNamespace | RejectionCause::Unavailable
            );
            let (detail, is_transient) =
                (redactor.redact_message(&error.detail), error.is_transient || may_resolve);
            Rejection { cause, error: Error { detail, is_transient, ..error } }
        })
    }
}

/// The server gives most of these causes one status, so only its message tells them apart.
fn classify_rejection(response: &HttpResponse) -> RejectionCause {
    let (message, details) = (response.error_message(), &response.body["details"]);
    let contains_any = |text: &str, patterns: &[&str]| patterns.iter().any(|pattern| text.contains(pattern));
    let is_immutable = |cause: &Value| {
        let patterns = ["field is immutable", "updates to statefulset spec", "cannot change roleRef"];
        contains_any(cause["message"].as_str().unwrap_or_default(), &patterns)
    };
    let causes = get_array_items(&details["causes"]);
    match response.status {
        StatusCode::NOT_FOUND if details["kind"] == "namespaces" => RejectionCause::MissingNamespace,
        StatusCode::NOT_FOUND => RejectionCause::UnknownKind,
        StatusCode::CONFLICT => RejectionCause::Unavailable,
        // kprov evaluates its own policy beforehand, so a denial comes from a policy that is being removed.
        _ if contains_any(
            &message,
            &[
                "failed calling webhook",
                "does not support dry run",
                "error looking up service account",
                NETWORK_POLICY_GUARD,
            ],
        ) =>
        {
            RejectionCause::Unavailable
        }
        StatusCode::FORBIDDEN => RejectionCause::Denied,
        _ if contains_any(&message, &["denied the request", "denied request"]) => RejectionCause::Denied,
        _ if message.contains("duplicate entries for key") => RejectionCause::DuplicateListItem,
        _ if !causes.is_empty() && causes.iter().all(is_immutable) => RejectionCause::ImmutableField,
        _ => RejectionCause::Invalid,
    }
}
