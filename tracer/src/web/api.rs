//! `/api/v1/incidents`: the store as JSON.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use axum::extract::{self, State};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use clap::Args;

use crate::store::{Ambiguous, Query, Reader};
use crate::text::untrusted;

pub fn routes(state_dir: Arc<Path>) -> Router {
    Router::new()
        .route("/api/v1/incidents", get(list))
        .route("/api/v1/incidents/{id}", get(one))
        .with_state(state_dir)
}

async fn list(State(dir): State<Arc<Path>>, uri: Uri) -> Response {
    match parse_query(&uri) {
        Ok(query) => read(dir, move |store| Ok(Json(store.list(&query)?).into_response())).await,
        Err(reason) => failure(StatusCode::BAD_REQUEST, &reason.to_string()),
    }
}

async fn one(State(dir): State<Arc<Path>>, extract::Path(id): extract::Path<String>) -> Response {
    read(dir, move |store| {
        Ok(match store.get(&id)? {
            Some(incident) => Json(incident).into_response(),
            None => failure(
                StatusCode::NOT_FOUND,
                "no stored incident has this id; /api/v1/incidents lists them",
            ),
        })
    })
    .await
}

/// A misspelt filter is refused, since it would match everything.
pub fn parse_query(uri: &Uri) -> Result<Query> {
    let flags = Query::augment_args(clap::Command::default());
    let known: Vec<_> = flags.get_arguments().filter_map(clap::Arg::get_long).collect();
    let explain = |error: extract::rejection::QueryRejection| {
        anyhow!("{}", std::error::Error::source(&error).unwrap_or(&error))
    };
    let given = extract::Query::<Vec<(String, String)>>::try_from_uri(uri).map_err(explain)?;
    if let Some((key, _)) = given.iter().find(|(key, _)| !known.contains(&key.as_str())) {
        bail!("unknown parameter `{key}`; use {}", known.join(", "));
    }
    Ok(extract::Query::try_from_uri(uri).map_err(explain)?.0)
}

async fn read(
    dir: Arc<Path>,
    answer: impl FnOnce(Reader) -> Result<Response> + Send + 'static,
) -> Response {
    let answered = tokio::task::spawn_blocking(move || answer(Reader::open(&dir)?)).await;
    answered.map_err(anyhow::Error::new).flatten().unwrap_or_else(|error| {
        let status = match error.is::<Ambiguous>() {
            true => StatusCode::BAD_REQUEST,
            false => StatusCode::INTERNAL_SERVER_ERROR,
        };
        failure(status, &format!("{error:#}"))
    })
}

fn failure(status: StatusCode, reason: &str) -> Response {
    let reason = untrusted::text(reason.as_bytes());
    (status, Json(serde_json::json!({ "error": reason }))).into_response()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn a_refused_parameter_is_named(
            key in "kind|state|since|limit|after|comm|colour",
            value in "[a-z0-9%+_-]{0,8}",
        ) {
            match parse_query(&format!("/?{key}={value}").parse().unwrap()) {
                Ok(_) => prop_assert_ne!(key, "colour"),
                Err(reason) => prop_assert!(key != "comm" && reason.to_string().contains(&key), "{}", reason),
            }
        }
    }
}
