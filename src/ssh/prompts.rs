//! Reads secrets from the inventory, or prompts for them on the terminal, one prompt at a time.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::sync::oneshot;

use crate::{inventory::SecretRef, model::Secret};

/// Prompts the user for passwords and passphrases.
pub trait SecretPrompter: Send + Sync {
    /// Shows `prompt`, which ends in `": "`, and blocks until the user answers. Returns `None` if there is no
    /// terminal.
    fn prompt_secret(&self, prompt: &str) -> Option<Secret>;
}

type SharedAnswer = Shared<BoxFuture<'static, Option<Secret>>>;

pub(super) struct Prompts {
    secrets: BTreeMap<SecretRef, Secret>,
    prompter: Arc<Mutex<Arc<dyn SecretPrompter>>>,
    answers: tokio::sync::Mutex<BTreeMap<String, SharedAnswer>>,
}

impl Prompts {
    pub fn new(secrets: BTreeMap<SecretRef, Secret>, prompter: Arc<dyn SecretPrompter>) -> Self {
        Self { secrets, prompter: Arc::new(Mutex::new(prompter)), answers: Default::default() }
    }

    /// Returns the value of a secret that the inventory refers to.
    pub fn get_secret(&self, reference: Option<&SecretRef>) -> Option<Secret> {
        self.secrets.get(reference?).cloned()
    }

    /// Prompts once for each distinct `question`, and returns the cached answer to later callers.
    pub async fn prompt_once(&self, question: &str) -> Option<Secret> {
        let mut answers = self.answers.lock().await;
        let answer =
            answers.entry(question.into()).or_insert_with(|| self.prompt_user(question).shared()).clone();
        drop(answers);
        answer.await
    }

    /// Prompts without caching the answer. Resolves to `None` if there is no terminal.
    pub fn prompt_user(&self, question: &str) -> BoxFuture<'static, Option<Secret>> {
        let (sender, receiver) = oneshot::channel();
        let (prompter, prompt) = (self.prompter.clone(), format!("{question}: "));
        // Use a plain thread: a task in tokio's blocking pool would delay process exit until the user
        // answers.
        thread::spawn(move || {
            let prompter = prompter.lock().unwrap_or_else(PoisonError::into_inner);
            if !sender.is_closed() {
                sender.send(prompter.prompt_secret(&prompt)).ok();
            }
        });
        receiver.map(|result| result.ok().flatten()).boxed()
    }
}
