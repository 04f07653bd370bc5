package realm

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// A stream keeps deliveries as they came off the wire until Next decodes them,
// so the link's reader does one copy for each frame. The prefetch bounds them.
type stream struct {
	link     *link
	id       uint64
	queue    ext.Text
	source   ext.Source
	listener driver.StreamListener // nil for Get
	stopped  atomic.Bool           // ended or closed

	mu      sync.Mutex
	arrived *ext.Buffer // nil if nothing has

	// Next's own.
	taking *ext.Buffer
	rest   []byte // of taking
	owed   int    // credit not yet returned
	asked  bool   // Next has been called
}

func (l *link) Consume(ctx context.Context, src driver.Source, listener driver.StreamListener) (driver.Stream, error) {
	s := &stream{link: l, listener: listener, source: ext.Source{
		Kind: src.Kind, Queue: src.Queue, Pattern: src.Pattern, From: src.From, Consumer: src.Consumer.Name, Prefetch: src.Prefetch,
		Volatile: src.Subscription.NoAck,
	}}
	var err error
	if s.id, err = l.open(ctx, ext.TypeConsume, &s.source, &s.queue, s); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *stream) receive(f ext.Frame) error {
	switch {
	case f.Type == ext.TypeDeliver:
		s.mu.Lock()
		wasEmpty := s.arrived == nil
		if wasEmpty {
			s.arrived = ext.NewBuffer()
		}
		s.arrived.Reserve(len(f.Body))
		s.arrived.B = append(s.arrived.B, f.Body...)
		s.mu.Unlock()
		if wasEmpty && s.listener != nil {
			s.listener.Ready()
		}
		return nil
	case f.Type == ext.TypeEnded && s.listener != nil:
		cause := new(ext.Error)
		err := f.Decode(cause)
		if err == nil && !s.stopped.Swap(true) {
			s.listener.Ended(cause)
		}
		return err
	}
	return f.Unexpected()
}

func (s *stream) Queue() string { return string(s.queue) }

func (s *stream) Next(in *driver.Inbound) bool {
	if !s.asked && s.listener != nil { // the first Credit lets suspects come
		s.asked = true
		s.link.conn.Send(ext.TypeCredit, s.id, new(ext.Number))
	}
	for len(s.rest) == 0 {
		s.taking.Free()
		s.mu.Lock()
		s.taking, s.arrived = s.arrived, nil
		s.mu.Unlock()
		if s.rest = nil; s.taking == nil {
			return false
		}
		s.rest = s.taking.B
	}
	d, rec, rest, err := ext.CutDelivery(s.rest)
	if s.rest = rest; err != nil || record.Decode(rec, in) != nil {
		*in, s.rest = driver.Inbound{}, nil
		s.link.conn.Close(errBadRecord)
		return false
	}
	in.Tag, in.Attempt, in.Redelivered = d.Tag, d.Attempt, d.Redelivered
	if s.source.Credited() {
		s.repay()
	}
	return true
}

// repay returns credit half a prefetch at a time, so that more messages are on
// their way while the other half is handled.
func (s *stream) repay() {
	if s.owed++; 2*s.owed >= s.source.Prefetch {
		s.link.conn.Send(ext.TypeCredit, s.id, new(ext.Number(s.owed)))
		s.owed = 0
	}
}

func (s *stream) Settle(settlement driver.Settlement) {
	if !s.source.Credited() && !s.stopped.Load() {
		s.link.conn.Settle(s.id, settlement)
	}
}

func (s *stream) Cancel(ctx context.Context) error {
	return s.link.request(ctx, ext.TypeCancel, new(ext.Number(s.id)), nil)
}

func (s *stream) Close(ctx context.Context) error {
	s.stopped.Store(true)
	return s.link.release(ctx, s.id)
}
