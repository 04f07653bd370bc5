package dial_test

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/dial"
)

// refusingAddress is the near end of a connection: its port is taken for the
// length of the test, and nothing listens on it.
func refusingAddress(t *testing.T) string {
	t.Helper()
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	conn, err := dial.TCP(t.Context(), l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn.LocalAddr().String()
}

// Deadlines of up to 200 µs fall at each point of a dial.
func TestAFailureIsARefusalOrTheEndOfTheContext(t *testing.T) {
	address := refusingAddress(t)
	for step := range 2000 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(step)*100*time.Nanosecond)
		_, err := dial.TCP(ctx, address)
		cutShort := errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil
		if !cutShort && !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("got %v while the context says %v", err, ctx.Err())
		}
		cancel()
	}
}
