package compat

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

const (
	// sendWindow bounds the messages that the server has not answered for. A
	// larger message goes alone.
	sendWindow = 4 << 20
	// overhead is what a message counts for in a window besides its bytes.
	overhead = 512
)

func weigh(m *messaging.Message) int {
	size := overhead + len(m.Body) + len(m.Topic) + len(m.ContentType)
	for name, value := range m.Headers {
		size += len(name) + len(value)
	}
	return size
}

func (l *link) Send(ctx context.Context, b *driver.Batch) error {
	rounds, errs := make([]*round, len(b.Messages)), make([]error, len(b.Messages))
	var obstacle error // holds up the rest, which must not overtake
	for i := range b.Messages {
		if errs[i] = obstacle; obstacle != nil {
			continue
		}
		rounds[i], errs[i] = l.produce(ctx, &b.Messages[i], b)
		if !errors.Is(errs[i], messaging.ErrInvalid) && !errors.Is(errs[i], messaging.ErrUnsupported) {
			obstacle = errs[i]
		}
	}
	for i, r := range rounds {
		if r != nil && b.Mode == driver.Confirm {
			errs[i] = doubting(r.wait(ctx))
		}
	}
	if err := cmp.Or(errs...); err == nil || len(errs) == 1 {
		return err
	}
	return &messaging.BatchError{Errs: errs}
}

// doubting turns a round's error into that of each of its messages. Only a
// refusal of the socket's rights is known to cover them all.
func doubting(err error) error {
	if err == nil || errors.Is(err, messaging.ErrUnauthorized) || errors.Is(err, messaging.ErrUnsupported) {
		return err
	}
	return fmt.Errorf("%w: %w", messaging.ErrUnconfirmed, err)
}

// produce sends one message of b. After an error, it was not sent.
func (l *link) produce(ctx context.Context, m *driver.Outbound, b *driver.Batch) (*round, error) {
	if m.Topic == "" {
		return nil, unsupported("a message to a Queue, or a reply", "publish to a Topic, and share the work with a Group")
	}
	weight := int64(min(weigh(&m.Message), sendWindow))
	if !l.window.TryAcquire(weight) {
		if err := l.window.Acquire(ctx, weight); err != nil {
			return nil, err
		}
	}
	var r *round
	frames, err := produceFrames(encode(m, b.From), l.publishing.maxPayload)
	if err == nil {
		r, err = l.publishing.submit(weight, b.Mode != driver.Confirm, frames...)
	}
	if err != nil {
		l.window.Release(weight)
	}
	return r, err
}

// produceFrames is the PRODUCE of an envelope, in chunks if it is long.
func produceFrames(envelope []byte, maxPayload int64) ([][]byte, error) {
	frames := sio.Split(envelope)
	if len(frames) == 1 {
		frames[0] = sio.AppendEvent(make([]byte, 0, len(envelope)+len(`42["PRODUCE",]`)), sio.NoAck, "PRODUCE", envelope)
	} else {
		transfer := rand.Text()
		for i, part := range frames {
			frames[i] = append(sio.AppendChunk(sio.AppendEventStart(nil, sio.NoAck, 0, "PRODUCE_CHUNK"), transfer, "", i, len(frames), part), ']')
		}
	}
	for _, frame := range frames {
		if int64(len(frame)) > maxPayload {
			return nil, fmt.Errorf("%w: the message needs a frame of %d bytes, and the server takes at most %d", messaging.ErrInvalid, len(frame), maxPayload)
		}
	}
	return frames, nil
}

func (l *link) Flush(ctx context.Context) error { return l.publishing.ask(ctx) }
