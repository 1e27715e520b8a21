//! The HTTP client under the stores. `object_store` limits the time of a whole request, which is either too short for a large
//! file or too long for a dead server. Here the limit is on silence.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::common::{Result, config_err};
use futures::{StreamExt, TryStreamExt};
use http::header::RANGE;
use http::{Method, StatusCode};
use http_body_util::StreamBody;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService, ReqwestConnector,
};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use tokio::time::{sleep, timeout};

use super::variable;

const TIMEOUT_VARIABLE: &str = "MANYLANE_HTTP_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A request's body may go as slowly as this, since its progress cannot be seen.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 32 << 10;

/// The pauses between tries to connect, or to send a body again.
const PAUSES_MS: [u64; 3] = [100, 400, 1000];

#[derive(Clone, Copy, Debug)]
pub(super) struct Transport {
    /// How long a server may be silent.
    pub timeout: Duration,
}

impl Transport {
    pub(super) fn from_env() -> Result<Self> {
        let timeout = match variable(TIMEOUT_VARIABLE).map(|text| text.parse::<f64>()) {
            None => DEFAULT_TIMEOUT,
            Some(Ok(seconds @ 0.001..=1e6)) => Duration::from_secs_f64(seconds),
            Some(_) => return config_err!("{TIMEOUT_VARIABLE} must be a number of seconds"),
        };
        Ok(Self { timeout })
    }

    pub(super) fn options() -> ClientOptions {
        // Only an address that the user has given can be plain HTTP.
        (ClientOptions::new().with_allow_http(true)).with_timeout_disabled()
    }

    /// For a busy server, as S3 is when it answers 503 SlowDown. A download that has brought bytes starts these afresh.
    pub(super) fn retries(self) -> RetryConfig {
        RetryConfig {
            backoff: BackoffConfig {
                init_backoff: Duration::from_millis(100),
                max_backoff: self.timeout.clamp(Duration::from_secs(2), DEFAULT_TIMEOUT) / 4,
                base: 3.0,
            },
            max_retries: 100,
            retry_timeout: self.timeout * 3 / 2,
        }
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(TimedClient {
            inner: ReqwestConnector::default().connect(options)?,
            timeout: self.timeout,
        }))
    }
}

#[derive(Debug)]
struct TimedClient {
    inner: HttpClient,
    timeout: Duration,
}

/// An error after which `object_store` does not try again.
pub(super) fn fatal(cause: impl ToString) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, io::Error::other(cause.to_string()))
}

/// The last of the causes of `error`, which says most.
pub(super) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().unwrap_or(error).to_string()
}

fn silent(limit: Duration) -> HttpError {
    let message = format!(
        "the server has sent nothing for {} s; {TIMEOUT_VARIABLE} sets that limit",
        limit.as_secs_f32()
    );
    HttpError::new(HttpErrorKind::Timeout, io::Error::other(message))
}

impl TimedClient {
    async fn send(&self, request: &HttpRequest) -> Result<HttpResponse, HttpError> {
        let sending = request.body().content_length() as u64 / MIN_UPLOAD_BYTES_PER_SECOND;
        let (limit, mut pauses) = (
            self.timeout + Duration::from_secs(sending),
            PAUSES_MS.iter(),
        );
        loop {
            let answer = timeout(limit, self.inner.execute(request.clone())).await;
            let error = match answer.unwrap_or_else(|_| Err(silent(limit))) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            // An absent server is given up on at once. A body may take longer than the store's own retries last.
            let is_retried_here =
                error.kind() == HttpErrorKind::Connect || request.method() == Method::PUT;
            match pauses.next() {
                _ if !is_retried_here => return Err(error),
                Some(&pause) => sleep(Duration::from_millis(pause)).await,
                None => return Err(fatal(root_cause(&error))),
            }
        }
    }
}

#[async_trait]
impl HttpService for TimedClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = self.send(&request).await?.into_parts();
        let is_resumable = request.headers().contains_key(http::header::IF_RANGE);
        // When it takes up a download, `object_store` would append the whole file to its first part.
        if head.status == StatusCode::OK && request.headers().contains_key(RANGE) && !is_resumable {
            return Err(fatal("the server gives no ranges"));
        }
        let limit = self.timeout;
        let next = move |mut parts: futures::stream::BoxStream<'static, _>| async move {
            let part = timeout(limit, parts.try_next()).await;
            let part = part.unwrap_or_else(|_| Err(silent(limit)))?;
            Ok(part.map(|part| (http_body::Frame::data(part), parts)))
        };
        let frames = futures::stream::try_unfold(body.bytes_stream(), next).boxed();
        // A body must be `Sync`.
        let frames = std::sync::Mutex::new(frames);
        let frames = futures::stream::poll_fn(move |context| {
            manylane_common::lock(&frames).poll_next_unpin(context)
        });
        let body = HttpResponseBody::new(StreamBody::new(frames));
        Ok(HttpResponse::from_parts(head, body))
    }
}
