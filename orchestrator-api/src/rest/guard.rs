//! Keeps out strangers, and web pages, which can send requests to any address that their reader can reach.

use std::net::Ipv4Addr;

use hyper::header::{ACCEPT_LANGUAGE, AUTHORIZATION, HOST, ORIGIN, USER_AGENT};
use hyper::{HeaderMap, StatusCode};

use super::Refusal;
use crate::Token;

/// `is_local` if the request came over loopback.
pub fn admit(headers: &HeaderMap, token: Option<&Token>, is_local: bool) -> Result<(), Refusal> {
    let value = |name| headers.get(name).map_or(&[][..], |value| value.as_bytes());
    let (status, cause) = match token {
        Some(token) if token.is_in(value(AUTHORIZATION)) => return Ok(()),
        Some(_) => (StatusCode::UNAUTHORIZED, "send the server's NMZ_TOKEN as `Authorization: Bearer TOKEN`"),
        // A page's POST or DELETE has an origin. Its GET of an image may have only the browser's name.
        None if headers.contains_key(ORIGIN)
            || headers.contains_key("sec-fetch-site")
            || value(USER_AGENT).starts_with(b"Mozilla/") =>
        {
            (StatusCode::FORBIDDEN, "requests from web browsers are refused")
        }
        // A page whose domain was rebound to this address can hide all that, but neither its domain
        // nor that it has a language. Other hosts may well know this one by a domain.
        None if is_domain(value(HOST)) && (is_local || headers.contains_key(ACCEPT_LANGUAGE)) => {
            (StatusCode::FORBIDDEN, "name this host by its address or as localhost, or use NMZ_TOKEN")
        }
        None => return Ok(()),
    };
    Err(Refusal(status, cause.to_owned()))
}

/// Whether a stranger could have registered it.
fn is_domain(host: &[u8]) -> bool {
    let host = String::from_utf8_lossy(host);
    let name = host.split(':').next().unwrap_or_default();
    name.contains('.') && name.parse::<Ipv4Addr>().is_err()
}
