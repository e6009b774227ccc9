//! Compresses text for the clients that ask for it.

use std::io::{self, Write};

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use flate2::Compression;
use flate2::write::GzEncoder;

const SMALLEST_BYTES: u64 = 512;
/// More than any scrape, which therefore never waits for another thread.
const LARGEST_INLINE_BYTES: usize = 512 << 10;

fn accepts_gzip(accept_encoding: &str) -> bool {
    let quality_of = |wanted: &str| {
        accept_encoding.split(',').find_map(|choice| {
            let (coding, weight) = choice.split_once(';').unwrap_or((choice, "q=1"));
            let quality = weight.rsplit('=').next()?.trim().parse().unwrap_or(0.0);
            coding.trim().eq_ignore_ascii_case(wanted).then_some(quality)
        })
    };
    quality_of("gzip").or_else(|| quality_of("*")).is_some_and(|quality: f32| quality > 0.0)
}

fn gzip(bytes: &Bytes) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    encoder.finish()
}

async fn gzip_body(body: Body) -> anyhow::Result<Vec<u8>> {
    Ok(match to_bytes(body, usize::MAX).await? {
        bytes if bytes.len() <= LARGEST_INLINE_BYTES => gzip(&bytes)?,
        bytes => tokio::task::spawn_blocking(move || gzip(&bytes)).await??,
    })
}

pub async fn compress(request: Request, next: Next) -> Result<Response, StatusCode> {
    let accepted = request.headers().get_all(header::ACCEPT_ENCODING);
    let wanted = accepted.iter().any(|value| value.to_str().is_ok_and(accepts_gzip));
    let (mut head, body) = next.run(request).await.into_parts();
    let media = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_text =
        media.is_some_and(|media| ["text/", "json", "xml"].iter().any(|word| media.contains(word)));
    head.headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    if !wanted || !is_text || body.size_hint().lower() < SMALLEST_BYTES {
        return Ok(Response::from_parts(head, body));
    }
    let compressed = gzip_body(body).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    head.headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, compressed.into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn gzip_is_used_only_if_its_own_quality_is_above_zero(
            before in "((br|\\*|identity)(;q=[01])?, ?){0,2}",
            name in "gzip|GZip",
            tenths in 0..10,
        ) {
            prop_assert_eq!(accepts_gzip(&format!("{before}{name} ; q=0.{tenths}")), tenths > 0);
            let unweighted = format!("{before}{name}");
            prop_assert!(accepts_gzip(&unweighted));
            prop_assert!(before.contains('*') || !accepts_gzip(&before));
        }
    }
}
