//! The limits on connections: how many, how long, and how large a request.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

/// For the TLS handshake and the whole of the first request.
const FIRST_REQUEST: Duration = Duration::from_secs(10);
/// For taking a response and sending the next request. It spans a scrape interval of a minute.
const NEXT_REQUEST: Duration = Duration::from_secs(75);
const LARGEST_REQUEST_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
struct Term {
    began: Instant,
    length: Duration,
}

/// A connection's time, which each complete request renews.
#[derive(Clone)]
pub struct Lease(Arc<Mutex<Term>>);

impl Lease {
    async fn run_out(&self) {
        loop {
            let Term { began, length } = *self.0.lock();
            if began.elapsed() >= length {
                return;
            }
            sleep_until(began + length).await;
        }
    }

    pub async fn serve<Answer: Future<Output = Response>>(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        answer: impl Fn(Request) -> Answer,
    ) {
        let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
            *self.0.lock() = Term { began: Instant::now(), length: NEXT_REQUEST };
            let has_body = !request.body().is_end_stream();
            let answer = (!has_body).then(|| answer(request.map(|_| Body::empty())));
            async move {
                Ok::<_, Infallible>(match answer {
                    Some(answer) => answer.await,
                    None => (
                        StatusCode::PAYLOAD_TOO_LARGE,
                        [(header::CONNECTION, "close")],
                        "No route takes a request body; send a GET without one.\n",
                    )
                        .into_response(),
                })
            }
        });
        let connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_buf_size(LARGEST_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        if let Err(error) = connection.await {
            log::debug!("a connection failed: {error}");
        }
    }
}

/// A newcomer is never turned away: the connection whose last request is oldest makes room for it.
pub struct Connections {
    most: usize,
    open: Vec<(Lease, JoinHandle<()>)>,
}

impl Connections {
    pub fn new(most: usize) -> Self {
        Self { most, open: Vec::new() }
    }

    pub async fn admit<Stream, Served: Future<Output = ()> + Send + 'static>(
        &mut self,
        accepted: io::Result<Stream>,
        serve: impl FnOnce(Stream, Lease) -> Served,
    ) {
        self.open.retain(|(_, task)| !task.is_finished());
        let is_out_of_files = |error: &io::Error| error.raw_os_error() == Some(libc::EMFILE);
        if self.open.len() >= self.most || accepted.as_ref().is_err_and(is_out_of_files) {
            self.close_stalest();
        }
        match accepted {
            Ok(stream) => {
                let term = Term { began: Instant::now(), length: FIRST_REQUEST };
                let lease = Lease(Arc::new(Mutex::new(term)));
                let served = serve(stream, lease.clone());
                let timed = lease.clone();
                let task = tokio::spawn(async move {
                    tokio::select! {
                        () = served => {}
                        () = timed.run_out() => {}
                    }
                });
                self.open.push((lease, task));
                // Each connection gets its turn before the next in a burst can push it out.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                log::debug!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(10)).await;
            }
        }
    }

    fn close_stalest(&mut self) {
        if let Some(stalest) = (0..self.open.len()).min_by_key(|&at| self.open[at].0.0.lock().began)
        {
            self.open.swap_remove(stalest).1.abort();
        }
    }
}
