//! Files on a web server.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use futures::TryStreamExt;
use http::header::{CONTENT_RANGE, ETAG, IF_RANGE, LAST_MODIFIED, RANGE};
use http::{HeaderValue, Method, StatusCode};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpService,
};
use object_store::http::HttpBuilder;
use object_store::{ClientOptions, ObjectStore};

use super::transport::{Transport, root_cause};
use crate::stores::temp_folder::name_disk;

/// The files below `url`.
pub(crate) fn store(url: &str) -> Result<Arc<dyn ObjectStore>> {
    let transport = Transport::from_env()?;
    let builder = (HttpBuilder::new().with_url(url))
        .with_retry(transport.retries())
        .with_client_options(Transport::options())
        .with_http_connector(HeadByGet(transport));
    Ok(Arc::new(builder.build()?))
}

/// Some servers refuse `HEAD`, or leave the length out of its answer. The head of a `GET` says the same.
#[derive(Debug)]
struct HeadByGet<T>(T);

impl HttpConnector for HeadByGet<Transport> {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(HeadByGet(self.0.connect(options)?)))
    }
}

#[async_trait]
impl HttpService for HeadByGet<HttpClient> {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.method() != Method::HEAD {
            return self.0.execute(request).await;
        }
        *request.method_mut() = Method::GET;
        let mut first_byte = request.clone();
        (first_byte.headers_mut()).insert(RANGE, HeaderValue::from_static("bytes=0-0"));
        if let Ok(mut answer) = self.0.execute(first_byte).await
            && let Some(range) = answer.headers().get(CONTENT_RANGE)
            && let Some(Ok(len)) =
                (range.as_bytes().rsplit(|&byte| byte == b'/').next()).map(HeaderValue::from_bytes)
            && answer.status() == StatusCode::PARTIAL_CONTENT
        {
            (answer.headers_mut()).insert(http::header::CONTENT_LENGTH, len);
            return Ok(answer);
        }
        // Its body is dropped unread.
        self.0.execute(request).await
    }
}

/// Why a try at a download has ended early.
enum Failure {
    /// Another may do better.
    Passing(String),
    Lasting(datafusion::common::DataFusionError),
}

impl From<HttpError> for Failure {
    fn from(error: HttpError) -> Self {
        Self::Passing(root_cause(&error))
    }
}

fn failed(cause: impl std::fmt::Display) -> datafusion::common::DataFusionError {
    plan_datafusion_err!("the download failed: {cause}")
}

struct Download<'a> {
    client: HttpClient,
    request: HttpRequest,
    path: &'a Path,
    out: File,
    len_bytes: u64,
    /// What tells the version that those bytes are of.
    validator: Option<HeaderValue>,
}

/// Fetches `url` into a new file at `path`. A store would refuse an answer that does not give its length beforehand.
pub(crate) async fn download(url: &str, path: &Path) -> Result<()> {
    let (transport, mut request) = (
        Transport::from_env()?,
        HttpRequest::new(HttpRequestBody::empty()),
    );
    *request.uri_mut() =
        (url::Url::parse(url).map_err(failed)?.as_str().parse()).map_err(failed)?;
    let mut download = Download {
        client: transport.connect(&Transport::options())?,
        request,
        path,
        out: File::create(path)?,
        len_bytes: 0,
        validator: None,
    };
    let retries = transport.retries();
    let (mut most_bytes, mut since, mut pause) = (0, Instant::now(), retries.backoff.init_backoff);
    loop {
        let cause = match download.resume().await {
            Ok(()) => return Ok(()),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Passing(cause)) => cause,
        };
        if download.len_bytes > most_bytes {
            (most_bytes, since) = (download.len_bytes, Instant::now());
            pause = retries.backoff.init_backoff;
        } else if since.elapsed() > retries.retry_timeout {
            return Err(failed(cause));
        }
        tokio::time::sleep(pause).await;
        pause = (2 * pause).min(retries.backoff.max_backoff);
    }
}

impl Download<'_> {
    /// Asks for the rest of the same version. A server that cannot give that sends all again.
    async fn resume(&mut self) -> Result<(), Failure> {
        let (mut request, path) = (self.request.clone(), self.path);
        let on_disk = |error| Failure::Lasting(name_disk(error, path).into());
        let validator = self.validator.clone().filter(|_| self.len_bytes > 0);
        if let Some(validator) = &validator {
            let range = format!("bytes={}-", self.len_bytes).parse();
            (request.headers_mut()).insert(RANGE, range.expect("it is ASCII"));
            request.headers_mut().insert(IF_RANGE, validator.clone());
        }
        let answer = match self.client.execute(request).await {
            Err(error) if error.kind() == HttpErrorKind::Unknown => {
                return Err(Failure::Lasting(failed(root_cause(&error))));
            }
            answer => answer?,
        };
        let (status, headers) = (answer.status(), answer.headers());
        let strong_tag = headers
            .get(ETAG)
            .filter(|tag| tag.as_bytes().starts_with(b"\""));
        let version = strong_tag.or(headers.get(LAST_MODIFIED)).cloned();
        let range = headers.get(CONTENT_RANGE).and_then(|it| it.to_str().ok());
        let rest =
            range.and_then(|range| range.strip_prefix(&format!("bytes {}-", self.len_bytes)));
        let mut total = None;
        match status.as_u16() {
            206 if validator.is_some() && version == validator && rest.is_some() => {
                total = rest.and_then(|rest| rest.split_once('/')?.1.parse::<u64>().ok());
            }
            206 | 416 if validator.is_some() => {
                self.validator = None;
                return Err(Failure::Passing(format!("the server answers {status}")));
            }
            200 | 203 => {
                (self.len_bytes, self.validator) = (0, version);
                self.out
                    .set_len(0)
                    .and(self.out.rewind())
                    .map_err(on_disk)?;
            }
            408 | 429 | 500 | 502..=504 => {
                return Err(Failure::Passing(format!("the server answers {status}")));
            }
            _ => return plan_err!("the server answers {status}").map_err(Failure::Lasting),
        }
        let mut parts = answer.into_body().bytes_stream();
        while let Some(part) = parts.try_next().await? {
            self.out.write_all(&part).map_err(on_disk)?;
            self.len_bytes += part.len() as u64;
        }
        match total.is_none_or(|total| total == self.len_bytes) {
            true => Ok(()),
            false => Err(Failure::Passing("the server sent too few bytes".to_owned())),
        }
    }
}
