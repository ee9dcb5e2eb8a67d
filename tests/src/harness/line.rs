//! The side channel between two processes or threads of the kit, which does not use the provider.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;

use crossbeam_channel::Receiver;
use socket2::Socket;

use crate::os;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// Run the case with this index.
    Run(usize),
    Verdict(Verdict),
    /// A value from the other side of a case.
    Say(String),
    /// The other side has nothing more to say in this case, with the reason if it is skipping it.
    Finished(Option<String>),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Passed,
    Skipped(String),
    Failed(String),
}

impl Message {
    fn encode(&self) -> String {
        let (tag, text) = match self {
            Self::Run(index) => ("run", &*index.to_string()),
            Self::Verdict(Verdict::Passed) => ("passed", ""),
            Self::Verdict(Verdict::Skipped(why)) => ("skipped", &**why),
            Self::Verdict(Verdict::Failed(why)) => ("failed", &**why),
            Self::Say(text) => ("say", &**text),
            Self::Finished(None) => ("finished", ""),
            Self::Finished(Some(why)) => ("skipping", &**why),
        };
        format!("{tag} {}\0", text.replace('\0', " "))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (tag, text) = std::str::from_utf8(bytes).ok()?.split_once(' ')?;
        Some(match tag {
            "run" => Self::Run(text.parse().ok()?),
            "passed" => Self::Verdict(Verdict::Passed),
            "skipped" => Self::Verdict(Verdict::Skipped(text.into())),
            "failed" => Self::Verdict(Verdict::Failed(text.into())),
            "say" => Self::Say(text.into()),
            "finished" => Self::Finished(None),
            "skipping" => Self::Finished(Some(text.into())),
            _ => return None,
        })
    }
}

/// Both receivers disconnect when the other end closes.
#[derive(Clone)]
pub(crate) struct Line {
    socket: Arc<Socket>,
    /// For the harness: `Run` and `Verdict`.
    pub control: Receiver<Message>,
    /// For the running case: `Say` and `Finished`.
    pub talk: Receiver<Message>,
}

impl Line {
    pub fn new(socket: Socket) -> io::Result<Self> {
        let socket = Arc::new(socket);
        let ((to_control, control), (to_talk, talk)) = (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let reader = socket.clone();
        std::thread::Builder::new().name("kit line".into()).spawn(move || {
            for message in BufReader::new(&*reader).split(0).map_while(|bytes| Message::decode(&bytes.ok()?)) {
                let to = if matches!(message, Message::Run(_) | Message::Verdict(_)) { &to_control } else { &to_talk };
                let _ = to.send(message);
            }
            // Whoever sees `talk` close may rely on `control` being closed too.
            drop(to_control);
        })?;
        Ok(Self { socket, control, talk })
    }

    /// A line, and the socket at its other end.
    pub fn pair() -> io::Result<(Self, Socket)> {
        let (near, far) = os::socket_pair()?;
        Ok((Self::new(near)?, far))
    }

    /// A closed line shows on the receivers, so sending reports nothing.
    pub fn send(&self, message: &Message) {
        let _ = (&*self.socket).write_all(message.encode().as_bytes());
    }
}
