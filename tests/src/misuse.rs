//! What safe code cannot do with registered memory.
//!
//! Each example is compiled twice: with a line that must be accepted, and with one in its place that must not be. So a
//! failure cannot come from anything else in it.

macro_rules! misuse {
    ($name:ident, $code:literal, $setup:literal, allowed: $allowed:literal, refused: $refused:literal) => {
        #[doc = concat!("```no_run\n", misuse!(@around $setup, $allowed), "\n```")]
        #[doc = concat!("```compile_fail,", $code, "\n", misuse!(@around $setup, $refused), "\n```")]
        struct $name;
    };
    (@around $setup:literal, $line:literal) => {
        concat!(
            "use udapl::*;\n",
            "fn consumer(endpoint: Endpoint, mut buffer: Buffer, other: Buffer, mut exposed: Exposed, agent: bulk::Agent)\n",
            "-> Result<(), Box<dyn std::error::Error>> {\n",
            $setup,
            "\n",
            $line,
            "\nOk(())\n}"
        )
    };
}

misuse!(WritingABufferThatIsBeingSent, "E0382", "",
    allowed: "buffer[0] = 1; endpoint.post_send(buffer, 0)?;",
    refused: "endpoint.post_send(buffer, 0)?; buffer[0] = 1;");

misuse!(ReadingABufferThatIsBeingFilled, "E0382", "",
    allowed: "let byte = buffer[0]; endpoint.post_read(buffer, exposed.remote(), 0)?;",
    refused: "endpoint.post_read(buffer, exposed.remote(), 0)?; let byte = buffer[0];");

misuse!(PostingABufferTwice, "E0382", "endpoint.post_recv(buffer, 0)?;",
    allowed: "endpoint.post_recv(other, 1)?;",
    refused: "endpoint.post_recv(buffer, 1)?;");

misuse!(KeepingASliceAcrossAPost, "E0505", "let slice = &buffer[..];",
    allowed: "let byte = slice[0]; endpoint.post_recv(buffer, 0)?;",
    refused: "endpoint.post_recv(buffer, 0)?; let byte = slice[0];");

misuse!(PostingABorrowedBuffer, "E0277", "",
    allowed: "endpoint.post_recv(buffer, 0)?;",
    refused: "endpoint.post_recv(&mut buffer, 0)?;");

misuse!(CloningABuffer, "E0277", "fn alias<T: Clone>(_: &T) {}",
    allowed: "alias(&exposed);",
    refused: "alias(&buffer);");

misuse!(PostingRawMemoryWithoutUnsafe, "E0133", "",
    allowed: "unsafe { endpoint.post_recv_raw(&[], 0) }?;",
    refused: "endpoint.post_recv_raw(&[], 0)?;");

misuse!(BorrowingExposedMemory, "E0308", "",
    allowed: "let bytes: &[u8] = &buffer;",
    refused: "let bytes: &[u8] = &exposed;");

misuse!(IndexingExposedMemory, "E0608", "let mut byte = [0];",
    allowed: "exposed.read(0, &mut byte)?;",
    refused: "byte[0] = exposed[0];");

misuse!(SharingExposedMemoryThatIsTakenBack, "E0502", "let bytes = exposed.take_back()?;",
    allowed: "bytes[0] = 1; let clone = exposed.clone();",
    refused: "let clone = exposed.clone(); bytes[0] = 1;");

misuse!(KeepingASliceOfAVecThatIsRegistered, "E0505", "let vec = vec![0u8; 8]; let slice = &vec[..];",
    allowed: "let byte = slice[0]; agent.register(vec);",
    refused: "agent.register(vec); let byte = slice[0];");

misuse!(RegisteringABorrow, "E0597", "let mut vec = vec![0u8; 8];",
    allowed: "agent.register(vec);",
    refused: "agent.register(&mut vec[..]);");

misuse!(RegisteringSharedBytesForWriting, "E0277", "let shared = std::sync::Arc::<[u8]>::from([0; 8]);",
    allowed: "agent.register_read_only(shared);",
    refused: "agent.register(shared);");

misuse!(BorrowingLentMemory, "E0308", "let loan = agent.allocate(8)?.lend(.., Access::REMOTE_WRITE)?;",
    allowed: "let bytes: &[u8] = &loan.take_back()?;",
    refused: "let bytes: &[u8] = &loan;");

misuse!(IndexingRegisteredMemory, "E0608", "let memory = agent.allocate(8)?;",
    allowed: "let byte = memory.slice(..)?[0];",
    refused: "let byte = memory[0];");

misuse!(KeepingASliceIntoALoan, "E0505", "let memory = agent.allocate(8)?; let held = memory.slice(..)?; let slice = &held[..];",
    allowed: "let byte = slice[0]; drop(held); let loan = memory.lend(.., Access::REMOTE_WRITE)?;",
    refused: "drop(held); let loan = memory.lend(.., Access::REMOTE_WRITE)?; let byte = slice[0];");
