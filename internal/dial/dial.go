// Package dial connects under a context, and tells an attempt that the context
// cut short from one that failed by itself.
package dial

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"
)

// TCP connects to address. If ctx ends first, the error wraps that of ctx.
func TCP(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err == nil {
		return conn, nil
	}
	if end := CutShort(ctx); end != nil && !errors.Is(err, end) {
		return nil, fmt.Errorf("%w: %w", err, end)
	}
	return nil, err
}

// CutShort is ctx.Err after a failed attempt. A socket times the deadline on
// its own and may fail just before ctx ends, so CutShort waits out that gap.
func CutShort(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	return ctx.Err()
}
