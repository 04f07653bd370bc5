package client_test

import (
	"context"
	"errors"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// A fadingHost refuses once and then is silent. Like a socket, it times the
// deadline on its own.
type fadingHost struct{ refused bool }

func (*fadingHost) Info() driver.Info { return driver.Info{Address: "fading"} }

func (h *fadingHost) Connect(ctx context.Context, _ driver.LinkListener) (driver.Link, error) {
	if !h.refused {
		h.refused = true
		return nil, syscall.ECONNREFUSED
	}
	deadline, _ := ctx.Deadline()
	time.Sleep(time.Until(deadline))
	return nil, os.ErrDeadlineExceeded
}

// A lateContext ends a little after its deadline, as any does on a busy machine.
type lateContext struct{ context.Context }

func (c lateContext) Deadline() (time.Time, bool) {
	deadline, ok := c.Context.Deadline()
	return deadline.Add(-time.Millisecond), ok
}

func TestOpenNamesTheLastAttemptThatRanItsCourse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := transport.Config{OnEvent: func(messaging.Event) {}}.OpenConnector(lateContext{ctx}, &fadingHost{})
		if !errors.Is(err, syscall.ECONNREFUSED) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the refusal and the deadline", err)
		}
	})
}
