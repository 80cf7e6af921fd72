//! The retry policy for requests that a web server or a registry answers with 408, 429 or 5xx,
//! or whose connection closes before the response.

use std::time::Duration;

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// The minimum delay before each retry.
const DELAYS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(4)];
/// The limit on the sum of one request's delays.
const MAX_TOTAL_DELAY: Duration = Duration::from_secs(60);
const MAX_RECONNECTS: usize = 10;

pub fn is_retryable_status(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}

/// The retry state of one request.
#[derive(Default)]
pub struct Backoff {
    retry_count: usize,
    reconnect_count: usize,
    total_delay: Duration,
}

impl Backoff {
    /// Whether to resend at once after `error`. Some proxies close the connection after each response
    /// without `Connection: close`, so a request on a pooled connection can fail with no server at fault.
    pub fn should_reconnect(&mut self, error: &reqwest::Error) -> bool {
        self.reconnect_count += 1;
        let is_closed = error.is_request() && !error.is_connect() && !error.is_timeout();
        is_closed && self.reconnect_count <= MAX_RECONNECTS
    }

    /// The delay before the next retry, at least `retry_after`. `None` if that retry would exceed a limit.
    pub fn next_delay(&mut self, retry_after: Option<Duration>) -> Option<Duration> {
        let delay = retry_after.unwrap_or_default().max(*DELAYS.get(self.retry_count)?);
        self.retry_count += 1;
        self.total_delay = self.total_delay.saturating_add(delay);
        (self.total_delay <= MAX_TOTAL_DELAY).then_some(delay)
    }
}

/// Reads `Retry-After` as seconds or as a date. `None` if it is absent, malformed or before `now`.
pub fn parse_retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?;
    match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => DateTimeParser::new().parse_timestamp(value).ok()?.duration_since(now).try_into().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_delays(retry_after_seconds: Option<u64>) -> Vec<u64> {
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next_delay(retry_after_seconds.map(Duration::from_secs)))
            .map(|delay| delay.as_secs())
            .collect()
    }

    #[test]
    fn delays_follow_retry_after_within_the_count_and_time_limits() {
        assert_eq!(collect_delays(None), [1, 2, 4]);
        assert_eq!(collect_delays(Some(3)), [3, 3, 4]);
        assert_eq!(collect_delays(Some(30)), [30, 30]);
        assert_eq!(collect_delays(Some(u64::MAX)), [0; 0]);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2027-01-08T12:00:00Z".parse().unwrap();
        for (value, expected_seconds) in [
            ("7", Some(7)),
            ("Fri, 08 Jan 2027 12:00:30 GMT", Some(30)),
            ("Fri, 08 Jan 2027 11:00:00 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, value.parse().unwrap())]);
            assert_eq!(
                parse_retry_after(&headers, now),
                expected_seconds.map(Duration::from_secs),
                "{value}"
            );
        }
    }
}
