package cli

import (
	"context"
	"io"
	"sync"
	"syscall"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// parentPatience is how long a message waits for a reader that may itself be
// waiting for the command to exit.
const parentPatience = 500 * time.Millisecond

// A handoff writes messages out. A write to a pipe succeeds whether or not
// anybody will read it, and "| head -1" would lose a buffer's worth. So, where
// the system can tell, a message counts as written once it has been read, and
// the next is not written before.
//
// The program that started the command may read nothing until it has exited.
// That reader gets the pipe's buffer, and what lies there stays unacknowledged
// until it is read or the command ends.
type handoff struct {
	out     io.Writer
	pipe    pipe // nil unless out is one that can be watched
	toOther bool // the reader is known not to be the parent

	mu       sync.Mutex
	buffered []bufferedMessage // oldest first
	size     int               // of those
	ending   bool
}

// A bufferedMessage lies in the pipe, and is Pending.
type bufferedMessage struct {
	delivery *messaging.Delivery
	size     int
}

// A pipe is the writing end of one.
type pipe interface {
	// unread counts the bytes that are waiting for the reader.
	unread() int
	// abandoned reports whether the reader has gone, or goes within wait.
	abandoned(wait time.Duration) bool
	// leadsToParent reports whether the parent process has the reading end.
	leadsToParent() bool
}

func newHandoff(out io.Writer) *handoff {
	return &handoff{out: out, pipe: watchPipe(out)}
}

// write writes d as text, and returns the status for d unless it fails.
func (h *handoff) write(ctx context.Context, d *messaging.Delivery, text []byte) (messaging.ConsumerStatus, error) {
	behind := h.acknowledgeRead() > 0
	if _, err := h.out.Write(text); err != nil || h.pipe == nil {
		return messaging.Ack, err
	}
	for start := time.Now(); h.pipe.unread() > 0; {
		waited := time.Since(start)
		if behind || waited > parentPatience && h.toParent() {
			return h.leaveInPipe(d, len(text)), nil
		}
		// A reader that is running takes microseconds, and a sleep takes longer.
		pause := min(max(waited-50*time.Microsecond, 0)/4, 20*time.Millisecond)
		if h.pipe.abandoned(pause) && h.pipe.unread() > 0 {
			return messaging.Requeue, syscall.EPIPE
		}
		if err := ctx.Err(); err != nil {
			return messaging.Requeue, err
		}
	}
	return messaging.Ack, nil
}

// toParent reports whether the reader is the parent process. Only a no is
// final: a shell has the reading end until it has started the rest of its
// pipeline.
func (h *handoff) toParent() bool {
	h.toOther = h.toOther || h.pipe == nil || !h.pipe.leadsToParent()
	return !h.toOther
}

func (h *handoff) leaveInPipe(d *messaging.Delivery, size int) messaging.ConsumerStatus {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ending {
		return messaging.Ack
	}
	h.buffered, h.size = append(h.buffered, bufferedMessage{d, size}), h.size+size
	return messaging.Pending
}

// acknowledgeRead settles the buffered messages that have been read, and
// counts the others.
func (h *handoff) acknowledgeRead() (left int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.buffered) > 0 {
		h.acknowledgeAllBut(h.pipe.unread())
	}
	return len(h.buffered)
}

func (h *handoff) acknowledgeAllBut(lastBytes int) {
	for len(h.buffered) > 0 && h.size-h.buffered[0].size >= lastBytes {
		_ = h.buffered[0].delivery.Settle(messaging.Ack, nil) // after a lost link it comes again
		h.buffered, h.size = h.buffered[1:], h.size-h.buffered[0].size
	}
}

// abandoned reports whether the output is a pipe whose reader has gone.
func (h *handoff) abandoned() bool { return h.pipe != nil && h.pipe.abandoned(0) }

// end leaves the buffered messages to their reader. If that has gone, it
// reports whether any are stranded: those must go back to their queue.
func (h *handoff) end() (stranded bool) {
	if h.abandoned() {
		return h.acknowledgeRead() > 0
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ending = true
	h.acknowledgeAllBut(0)
	return false
}
