//! Namazu's REST protocol, version 3.

mod guard;
mod mailboxes;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue, LOCATION, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use percent_encoding::percent_decode_str;
use tokio::net::TcpStream;
use tokio::time::timeout;

pub use self::mailboxes::Mailboxes;
use self::mailboxes::Owner;
use crate::endpoints::Port;
use crate::{LARGEST_MESSAGE, PATIENCE, Signal};

pub const ROOT: &str = "/api/v3";
/// In the answer to `GET /`.
pub const SEED_HEADER: &str = "nmz-seed";
const LARGEST_HEAD: usize = 64 << 10;
const TOO_SLOW: &[u8] = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json; charset=UTF-8";

type Response = hyper::Response<Full<Bytes>>;

struct Refusal(StatusCode, String);

/// Namazu answers a bad event with 500, and not with 400.
fn failure(cause: impl std::fmt::Display) -> Refusal {
    Refusal(StatusCode::INTERNAL_SERVER_ERROR, format!("{cause:#}"))
}

pub async fn serve(mut stream: TcpStream, port: Arc<Port>) -> TcpStream {
    let is_local = stream.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    let port = &*port;
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(respond(request, port, is_local).await.unwrap_or_else(refuse))
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_header_size(LARGEST_HEAD);
    let ended = http.title_case_headers(true).serve_connection(TokioIo::new(&mut stream), service).await;
    if ended.is_err_and(|error| error.is_timeout()) {
        let _ = stream.try_write(TOO_SLOW);
    }
    stream
}

async fn respond(request: Request<Incoming>, port: &Port, is_local: bool) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let hub = &port.hub;
    guard::admit(&head.headers, hub.options.token.as_ref(), is_local)?;
    let parameter = |name: &str| {
        let mut pairs = head.uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
        pairs.find_map(|(key, value)| (key == name).then_some(value))
    };
    let owner = |entity: &str| Owner {
        node: port.node.clone(),
        entity: entity.to_owned(),
        client: parameter("client").map(str::to_owned),
    };
    let path = head.uri.path();
    let steps: Vec<_> =
        path.split('/').skip(1).map(|step| percent_decode_str(step).decode_utf8_lossy()).collect();
    match (head.method.as_str(), &Vec::from_iter(steps.iter().map(|step| &**step))[..]) {
        ("GET", [""]) => {
            let mut banner =
                reply(TEXT, format!("Hello Namazu! -- RESTInspectorHandler(pid={})\n", std::process::id()));
            banner.headers_mut().insert(SEED_HEADER, hub.orchestrator.seed().into());
            Ok(banner)
        }
        (_, ["api", "v3", _, .., ""]) if !path.contains("//") => Ok(redirect(head.uri.to_string(), path)),
        ("POST", ["api", "v3", "events", poster, uuid]) => {
            let signal = Signal::parse(&read(body).await?, poster).map_err(failure)?;
            if signal.uuid() != *uuid {
                return Err(failure(format!("uuid mismatch: {uuid} vs {}", signal.uuid())));
            }
            let mailbox = hub.mailboxes.open(owner(signal.entity()))?;
            let place = mailbox.reserve()?;
            hub.decide(signal, port.node.as_deref(), |action, debt| place.fill(&action, debt))
                .map_err(failure)?;
            Ok(reply(JSON, "{}\n"))
        }
        ("GET", ["api", "v3", "actions", entity]) => {
            let action = hub.mailboxes.open(owner(entity))?.oldest().await;
            Ok(reply(JSON, action.ok_or_else(|| failure("could not get action"))?))
        }
        ("DELETE", ["api", "v3", "actions", entity, uuid]) => {
            hub.mailboxes.open(owner(entity))?.remove(uuid);
            Ok(reply(JSON, "{}\n"))
        }
        ("POST", ["api", "v3", "control"])
            if let Some(op @ ("enableOrchestration" | "disableOrchestration")) = parameter("op") =>
        {
            hub.options.disabled.store(op == "disableOrchestration", Ordering::Relaxed);
            Ok(Response::default())
        }
        _ => Err(Refusal(StatusCode::NOT_FOUND, "404 page not found".into())),
    }
}

async fn read(body: Incoming) -> Result<Bytes, Refusal> {
    let too_large =
        || Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {LARGEST_MESSAGE} bytes"));
    if body.size_hint().lower() > LARGEST_MESSAGE as u64 {
        return Err(too_large());
    }
    match timeout(PATIENCE, Limited::new(body, LARGEST_MESSAGE).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Refusal(StatusCode::BAD_REQUEST, error.to_string())),
        Err(_) => Err(Refusal(StatusCode::REQUEST_TIMEOUT, format!("the body took over {PATIENCE:?}"))),
    }
}

fn reply(kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn refuse(Refusal(status, cause): Refusal) -> Response {
    log::debug!("refused a REST request: {cause}");
    let mut response = reply(TEXT, cause + "\n");
    *response.status_mut() = status;
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// To `uri` without the slash that ends its `path`.
fn redirect(uri: String, path: &str) -> Response {
    let place = uri.replacen(path, path.trim_end_matches('/'), 1);
    let link = place.replace('&', "&amp;").replace('"', "&#34;");
    let mut response =
        reply("text/html; charset=utf-8", format!("<a href=\"{link}\">Moved Permanently</a>.\n\n"));
    *response.status_mut() = StatusCode::MOVED_PERMANENTLY;
    response.headers_mut().extend(HeaderValue::try_from(place).map(|place| (LOCATION, place)));
    response
}
