package cli

import (
	"io"
	"syscall"
	"time"
)

// readerPatience is how long a message waits for a pipe's reader. It is short,
// since some programs read nothing until the writer has exited.
const readerPatience = 500 * time.Millisecond

// A handoff writes messages out. A write to a pipe succeeds whether or not
// anybody will read it, and "| head -1" would lose a buffer's worth. So, where
// the system can tell, a handoff waits for the reader to take each message
// before it counts as written. A reader that falls behind gets the pipe's
// buffer, as from any program, until it catches up.
type handoff struct {
	out    io.Writer
	pipe   pipe // nil unless out is one that can be watched
	behind bool // the reader has outlasted readerPatience
}

// A pipe is the writing end of one.
type pipe interface {
	// unread reports whether bytes are waiting for the reader.
	unread() bool
	// abandoned reports whether the reader has gone, or goes within wait.
	abandoned(wait time.Duration) bool
}

func newHandoff(out io.Writer) *handoff {
	return &handoff{out: out, pipe: watchPipe(out)}
}

func (h *handoff) write(message []byte) error {
	h.behind = h.behind && h.pipe.unread()
	if _, err := h.out.Write(message); err != nil || h.pipe == nil || h.behind {
		return err
	}
	for start := time.Now(); h.pipe.unread(); {
		waited := time.Since(start)
		if h.behind = waited > readerPatience; h.behind {
			break
		}
		// A reader that is running takes microseconds, and a sleep takes longer.
		pause := max(waited-50*time.Microsecond, 0) / 4
		if h.pipe.abandoned(pause) && h.pipe.unread() {
			return syscall.EPIPE
		}
	}
	return nil
}
