//! Connecting and accepting with a queue pair of rsock's own. It joins the steps of `cm` to a [`Connection`].
//!
//! Each end's private data is its stream's hello. A caller can have more bytes sent after that.

use std::sync::Arc;

use super::connection::Connection;
use super::protocol::Hello;
use super::stream::Tuning;
use crate::cm::connector::Connector;
use crate::cm::endpoints::Endpoints;
use crate::cm::event_loop::Key;
use crate::cm::request::{Request, RequestInfo};
use crate::runtime::notify::Source;
use crate::sys::rdmacm::{Id, Parameters};
use crate::sys::{Errno, Result};

/// A connect in progress. Its owner passes each event to the connector, and takes the step that this asks for.
pub struct Outgoing {
    pub connector: Connector,
    /// `None` until the route is known.
    connection: Option<Arc<Connection>>,
}

impl Outgoing {
    pub fn new(connector: Connector) -> Self {
        Self { connector, connection: None }
    }

    /// Makes the connection, once the route is known, and returns its queue pair's number. `is_client` chooses the
    /// form of its hello.
    pub fn create_connection(
        &mut self,
        key: Key,
        endpoints: &Endpoints,
        is_client: bool,
        tuning: Tuning,
        source: Arc<Source>,
    ) -> Result<u32> {
        let first_step = self.connector.first_step()?;
        let connection = Connection::new(key, endpoints, is_client, tuning, source, first_step)?;
        Ok(self.connection.insert(connection).queue_pair_number)
    }

    pub fn send_request(&mut self, parameters: &Parameters, after_hello: &[u8]) -> Result<()> {
        let connection = self.connection.as_ref().ok_or(Errno::PROTO)?;
        let data = [&connection.hello, after_hello].concat();
        self.connector.request(connection.queue_pair_number, parameters, &data)
    }

    /// Activates the queue pair with the hello from the peer's reply, and confirms the connection.
    pub fn establish(&mut self, hello: Hello) -> Result<Arc<Connection>> {
        let connection = self.connection.as_ref().ok_or(Errno::PROTO)?;
        connection.activate(hello, &self.connector.last_steps()?)?;
        self.connector.establish()?;
        connection.handle_established();
        Ok(connection.clone())
    }

    /// Gives the connect up.
    pub fn abandon(self) {
        if let Some(connection) = self.connection {
            connection.destroy_queue_pair();
        }
    }
}

/// Makes a connection whose queue pair is ready to send, for a request that this or another process holds. `hello`
/// comes from that request.
pub fn prepare_answer(
    key: Key,
    request: &RequestInfo,
    hello: Hello,
    tuning: Tuning,
) -> Result<Arc<Connection>> {
    let [first_step, later_steps @ ..] = request.steps(&tuning.protocol.parameters());
    let connection = Connection::new(key, &request.endpoints, false, tuning, Arc::default(), first_step)?;
    connection.activate(hello, &later_steps).inspect_err(|_| connection.destroy_queue_pair())?;
    Ok(connection)
}

/// Sends the reply for a connection from [`prepare_answer`]. If that fails, the queue pair is destroyed.
pub fn send_answer(request: Request, connection: &Connection, after_hello: &[u8]) -> Result<Id> {
    let granted = connection.protocol().parameters();
    let data = [&connection.hello, after_hello].concat();
    request
        .accept(connection.queue_pair_number, &granted, &data)
        .inspect_err(|_| connection.destroy_queue_pair())
}
