//! The side of a session that accepts rails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::ConnRequest;
use zerocopy::IntoBytes;

use super::{Rail, Role, Session, Slot, spawn};
use crate::device::Device;
use crate::handshake::{Answer, Hello, NO_RESOURCES};
use crate::listener::Server;
use crate::peer::Shared;
use crate::{Path, PathState, Result};

/// How long a client gets to try its paths. Its own timeout is what should end a connect.
const READY_TIME: Duration = Duration::from_secs(120);

pub(crate) fn start(shared: &Arc<Shared>, server: Arc<Server>, id: u64) -> Result<()> {
    spawn(shared, move |shared| Session::new(shared, id, Role::Server(server), Instant::now() + READY_TIME).run())
}

impl Session {
    /// Dropping a request refuses it.
    pub(super) fn accept(&mut self, request: &ConnRequest, device: Arc<Device>, hello: &Hello, answer: &Answer) {
        let (path, serial, (address, port)) = (usize::from(hello.path.get()), hello.serial.get(), request.peer());
        self.paths.resize_with(self.paths.len().max(path + 1), Slot::default);
        if self.is_closing() || serial <= self.paths[path].last_serial {
            return;
        }
        self.paths[path].last_serial = serial;
        self.end_rail(path, "the peer connected again");
        if path > 0 {
            self.show_path(path, device.provider(), address);
        } else if let Some(address) = address.socket(port as u16) {
            self.shared.address.get_or_init(|| address);
        }
        let accepted = Rail::new(device, serial).and_then(|rail| {
            request.accept(&rail.endpoint, answer.as_bytes())?;
            Ok(rail)
        });
        match accepted {
            Ok(rail) => self.paths[path].rail = Some(rail),
            Err(error) => {
                log::warn!("refusing a connection from {address}: {error}");
                self.update_path(path, |path| path.cause = error.to_string());
                // It fails only if the requester has gone.
                let _ = request.reject(Answer::new(NO_RESOURCES).as_bytes());
            }
        }
    }

    /// Whether the client's first rail has come and gone, or was refused, and no other is up. During a connect, that ends it.
    pub(super) fn is_abandoned(&self) -> bool {
        let (is_server, first) = (matches!(self.role, Role::Server(_)), &self.paths[0]);
        is_server && first.last_serial > 0 && first.rail.is_none() && self.rails().next().is_none()
    }

    /// Lists a path for the program, unless it is listed already.
    pub(super) fn show_path(&self, path: usize, provider: &str, address: dat_core::Address) {
        let transport = crate::device::transport_of(provider);
        let name = if provider == "shm" { provider.into() } else { format!("{provider} {address}") };
        let paths = &mut self.shared.view.lock().paths;
        paths.resize(paths.len().max(path + 1), None);
        let (state, cause) = (PathState::Down, String::new());
        paths[path].get_or_insert(Path { name, transport, state, bytes: 0, retries: 0, speed: 0.0, cause });
    }
}
