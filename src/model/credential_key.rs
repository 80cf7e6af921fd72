//! Decides from the name of a key, variable or flag whether its value is a credential.

/// A key that contains one of these names a credential.
const CREDENTIAL_SUBSTRINGS: &str = "password passwd passphrase secret token credential apikey privatekey \
    accesskey dockerconfig connectionstring webhookurl requirepass masterauth checksum";
/// A key that ends in one of these words names a credential.
const CREDENTIAL_WORDS: &str = "pass pwd pw auth authorization bearer dsn salt cookie";
/// A key that ends in one of these words locates or configures a credential.
const REFERENCE_WORDS: &str = "name names ref refs path file dir directory type mode ttl seconds enabled \
    selector namespace user username host port";
/// `key` after one of these words is not a cryptographic key, or is a public one.
const PUBLIC_KEY_PREFIXES: &str = "topology label public pub match sort";

fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// Splits `key` into lower-case words, at punctuation and at the start of each camel-case word.
fn split_words(key: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lower_case = false;
    for character in key.chars() {
        if follows_lower_case && character.is_ascii_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_ascii_alphabetic() { character.to_ascii_lowercase() } else { ' ' });
        follows_lower_case = character.is_ascii_lowercase();
    }
    spaced.split_whitespace().map(String::from).collect()
}

/// Whether `key` names something that refers to a credential, such as `secretName` or `token_file`.
pub(super) fn is_reference_key(key: &str) -> bool {
    split_words(key).last().is_some_and(|word| is_listed(REFERENCE_WORDS, word))
}

/// Whether `key` names a credential, such as `DB_PASSWORD`, `apiKey` or `--client-secret`.
pub fn is_credential_key(key: &str) -> bool {
    let words = split_words(key);
    let Some(last_word) = words.last().filter(|word| !is_listed(REFERENCE_WORDS, word)) else { return false };
    let joined = words.concat();
    let is_private_key =
        |pair: &[String]| is_listed("key keys", &pair[1]) && !is_listed(PUBLIC_KEY_PREFIXES, &pair[0]);
    !joined.starts_with("existing")
        && (CREDENTIAL_SUBSTRINGS.split(' ').any(|substring| joined.contains(substring))
            || is_listed(CREDENTIAL_WORDS, last_word)
            || words.windows(2).any(is_private_key))
}
