//! The listeners and requests that a protocol hands to the core.

use std::any::Any;

use dat_core::provider::{Listener, Request};

use crate::wire::PrivateData;

struct Listening(Option<Box<dyn FnOnce() + Send>>);

impl Listener for Listening {}

impl Drop for Listening {
    fn drop(&mut self) {
        if let Some(stop) = self.0.take() {
            stop();
        }
    }
}

/// A listener that calls `stop` when it is dropped.
pub fn listener(stop: impl FnOnce() + Send + 'static) -> Box<dyn Listener> {
    Box::new(Listening(Some(Box::new(stop))))
}

/// A request that is rejected unless it is accepted. `T` is what the protocol needs in order to accept it.
pub struct Pending<T> {
    /// What the protocol noted when the request came.
    pub details: T,
    reject: Option<Box<dyn FnOnce(Option<PrivateData>) + Send>>,
}

impl<T: Send + 'static> Pending<T> {
    /// `reject` gets the consumer's private data on a reject, and `None` if the request is dropped.
    pub fn boxed(details: T, reject: impl FnOnce(Option<PrivateData>) + Send + 'static) -> Box<dyn Request> {
        Box::new(Pending { details, reject: Some(Box::new(reject)) })
    }

    /// Recovers what [`boxed`](Self::boxed) made.
    pub fn from_request(request: Box<dyn Request>) -> Result<Box<Self>, String> {
        (request as Box<dyn Any>).downcast().map_err(|_| "the request comes from another provider".into())
    }

    /// Notes that the reply is on its way.
    pub fn accepted(&mut self) {
        self.reject = None;
    }
}

impl<T: Send + 'static> Request for Pending<T> {
    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        if let Some(reject) = self.reject.take() {
            reject(PrivateData::new(private_data).ok());
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(reject) = self.reject.take() {
            reject(None);
        }
    }
}
