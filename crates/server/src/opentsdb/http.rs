//! The routes of the HTTP API, with their password and the compression of their answers.

use std::borrow::Cow;
use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::body::RequestBody;
use super::failure::{ApiFailure, Result};
use super::{Socket, TsdbState, names, put, query};

/// How long a connection may be idle, and a body take to arrive.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// How long the rest of a refused body is read, so that its client hears the refusal and not a reset.
const LINGER: Duration = Duration::from_secs(2);

/// A smaller answer is not worth compressing.
const GZIP_BYTES: usize = 1024;

/// A request that has been read.
pub(super) struct ApiRequest {
    parameters: Vec<(String, String)>,
    body: RequestBody,
}

impl ApiRequest {
    pub fn body(&self) -> &[u8] {
        self.body.bytes()
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.parameters
            .iter()
            .filter(move |(own, _)| own == name)
            .map(|(_, value)| &**value)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).last()
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }
}

/// A status and a body of JSON.
pub(super) type ApiResponse = (u16, String);

/// What answers on a thread that may block.
type Handler = fn(&ApiRequest, &TsdbState) -> Result<ApiResponse>;

pub(super) async fn serve(
    socket: impl Socket,
    peer: SocketAddr,
    refusal: Option<ApiFailure>,
    shared: &Arc<TsdbState>,
) {
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let (refusal, shared) = (refusal.clone(), shared.clone());
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let answer = match refusal {
                Some(refusal) => Err(refusal),
                None => answer(&head, body, peer, &shared).await,
            };
            Ok::<_, Infallible>(respond(&head, answer, peer).await)
        })
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .keep_alive(refusal.is_none());
    let mut connection = builder.serve_connection(TokioIo::new(socket), service);
    tokio::select! {
        _ = std::future::poll_fn(|context| connection.poll_without_shutdown(context)) => {}
        () = shared.draining() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            return drop(connection.await);
        }
    }
    let mut socket = connection.into_parts().io.into_inner();
    let linger = async {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, linger).await;
}

async fn respond(
    head: &Parts,
    answer: Result<ApiResponse>,
    peer: SocketAddr,
) -> Response<Full<Bytes>> {
    let (code, body) = answer.unwrap_or_else(|failure| {
        tracing::warn!(%peer, path = head.uri.path(), code = failure.code, error = failure.message, "failed");
        (failure.code, failure.body())
    });
    let (mut response, mut body) = (Response::new(()), Bytes::from(body));
    *response.status_mut() = StatusCode::from_u16(code).unwrap_or_default();
    let mut add = |name, value| {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value))
    };
    if !body.is_empty() {
        add(header::CONTENT_TYPE, "application/json; charset=UTF-8");
    }
    if code == 401 {
        add(header::WWW_AUTHENTICATE, "Basic realm=\"manylane\"");
    }
    let is_gzip = |coding: &str| {
        coding
            .split_once(';')
            .map_or(coding.trim() == "gzip", |(name, weight)| {
                name.trim() == "gzip" && weight.contains(|digit| ('1'..='9').contains(&digit))
            })
    };
    if body.len() >= GZIP_BYTES && text(head, header::ACCEPT_ENCODING).split(',').any(is_gzip) {
        let plain = body.clone();
        let pack = move || {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&plain).and_then(|()| encoder.finish())
        };
        if let Ok(Ok(packed)) = tokio::task::spawn_blocking(pack).await {
            add(header::CONTENT_ENCODING, "gzip");
            body = packed.into();
        }
    }
    response.map(|()| Full::new(body))
}

fn text(head: &Parts, name: header::HeaderName) -> Cow<'_, str> {
    String::from_utf8_lossy(head.headers.get(name).map_or(b"", HeaderValue::as_bytes))
}

fn password(head: &Parts) -> Option<Vec<u8>> {
    let text = text(head, header::AUTHORIZATION);
    let (_, encoded) = text
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let pair = base64::engine::general_purpose::STANDARD
        .decode(encoded.trim())
        .ok()?;
    pair.splitn(2, |&byte| byte == b':')
        .nth(1)
        .map(<[u8]>::to_vec)
}

async fn answer(
    head: &Parts,
    body: Incoming,
    peer: SocketAddr,
    shared: &Arc<TsdbState>,
) -> Result<ApiResponse> {
    if !shared.admits(&password(head).unwrap_or_default()) {
        let failure = ApiFailure::new(
            401,
            "This server needs its password, by HTTP's basic authentication",
        );
        shared.note_refusal(peer, &failure);
        return Err(failure);
    }
    let path = head.uri.path().trim_matches('/');
    let route = path
        .strip_prefix("api/v1/")
        .or(path.strip_prefix("api/"))
        .unwrap_or_default();
    let handler: Option<Handler> = match route {
        "put" => Some(put::answer),
        "suggest" => Some(names::suggest),
        "search/lookup" => Some(names::lookup),
        "aggregators" => Some(|_, _| names::aggregators()),
        "config/filters" => Some(|_, _| names::filters()),
        "version" => Some(|_, _| names::version()),
        "query" => None,
        _ => return Err(ApiFailure::new(404, "Endpoint not found")),
    };
    if head.method != Method::POST && (head.method != Method::GET || route == "put") {
        let details = format!(
            "The HTTP method [{}] is not permitted for this endpoint",
            head.method
        );
        return Err(ApiFailure::new(405, "Method not allowed").with_details(details));
    }
    // Any page may have a browser send this to loopback, and the type of the body tells nothing.
    if route == "put" && head.headers.contains_key(header::ORIGIN) {
        return Err(ApiFailure::new(403, "A web page may not put points"));
    }
    let is_packed = match &*text(head, header::CONTENT_ENCODING).to_ascii_lowercase() {
        "" | "identity" => false,
        "gzip" | "x-gzip" => true,
        coding => {
            return Err(ApiFailure::new(
                415,
                format!("The body's encoding is {coding}, and only gzip is read"),
            ));
        }
    };
    let body = timeout(
        IDLE_TIMEOUT,
        RequestBody::read(body, route == "put", shared),
    )
    .await;
    let mut body = body.map_err(|_| ApiFailure::new(408, "The body did not arrive in time"))??;
    let parameters = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
        .into_owned()
        .collect();
    let read = move || {
        if is_packed {
            body.unpack()?;
        }
        Ok(ApiRequest { parameters, body })
    };
    let own = shared.clone();
    match handler {
        None => query::answer(read, shared).await,
        Some(handler) => tokio::task::spawn_blocking(move || handler(&read()?, &own)).await?,
    }
}
