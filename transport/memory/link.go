package memory

import (
	"cmp"
	"context"
	"errors"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A link is an engine session. Nothing in it waits, so contexts go unused.
type link struct {
	*broker.Session
	broker  *Broker
	network *Network
}

var _ driver.Admin = (*link)(nil)

func (l *link) attach() error { return cmp.Or(l.Err(), l.network.add(l), l.broker.network.add(l)) }

func (l *link) detach() {
	l.Session.Close()
	l.network.remove(l)
	l.broker.network.remove(l)
}

func (l *link) Close(context.Context) error {
	l.detach()
	return nil
}

func (l *link) Declare(_ context.Context, t messaging.Topology) (string, error) {
	return l.Session.Declare(t)
}

func (l *link) Send(_ context.Context, b *driver.Batch) error {
	plain := !l.broker.kit
	for i := range b.Messages {
		plain = plain && b.Messages[i].Native == nil
	}
	if !plain {
		return l.sendEach(b)
	}
	var few [4]record.Record
	records := few[:0]
	if len(b.Messages) > len(few) {
		records = make([]record.Record, 0, len(b.Messages))
	}
	for i := range b.Messages {
		records = append(records, record.New(&b.Messages[i], b.From))
	}
	return l.publish(broker.Batch{Records: records, Mandatory: b.Mandatory}, b.Mode)
}

// publish hides what a sender that waits for no confirm would never hear.
func (l *link) publish(batch broker.Batch, mode driver.Mode) error {
	err := l.Session.Send(batch)
	if _, ofMessages := errors.AsType[*messaging.BatchError](err); ofMessages && mode != driver.Confirm {
		return nil
	}
	return err
}

// sendEach is Send for messages that may have a Native, or meet the test kit.
func (l *link) sendEach(b *driver.Batch) error {
	errs, failed := make([]error, len(b.Messages)), false
	var stopped error // keeps later messages from overtaking one that is sent again
	for i := range b.Messages {
		if errs[i] = stopped; stopped != nil {
			continue
		}
		errs[i] = l.sendOne(&b.Messages[i], b)
		failed = failed || errs[i] != nil
		if errors.Is(errs[i], driver.ErrLinkDown) || errors.Is(errs[i], messaging.ErrBlocked) {
			stopped = errs[i]
		}
	}
	if failed {
		return &messaging.BatchError{Errs: errs}
	}
	return nil
}

func (l *link) sendOne(m *driver.Outbound, b *driver.Batch) error {
	native, err := copyNative(m.Native)
	if err != nil {
		return err
	}
	r := record.New(m, b.From)
	send := func() error {
		err := l.publish(broker.Batch{Records: []record.Record{r}, Natives: []any{native}, Mandatory: b.Mandatory}, b.Mode)
		if failures, ok := errors.AsType[*messaging.BatchError](err); ok {
			return failures.Errs[0]
		}
		return err
	}
	if !l.broker.kit || b.Mode == driver.Reply {
		return send()
	}
	return l.broker.intercept(broker.Delivery{Record: r, Native: native}, send)
}

func (l *link) Flush(context.Context) error {
	if l.Err() != nil {
		return driver.ErrLinkDown
	}
	return nil
}

func (l *link) Consume(_ context.Context, src driver.Source, listener driver.StreamListener) (driver.Stream, error) {
	st, err := l.Session.Consume(broker.Source{
		Queue: src.Queue, Kind: src.Kind, Pattern: src.Pattern, From: src.From, Prefetch: src.Prefetch, Unattended: true,
	}, listener)
	if err != nil {
		return nil, err
	}
	l.broker.noteSubscription(src.Done, st.Queue())
	return &stream{Stream: st}, nil
}

func (l *link) Remove(_ context.Context, src driver.Source) error { return l.Session.Remove(src.Queue) }

func (l *link) Claim(_ context.Context, role messaging.Role, name string) (func(context.Context) error, error) {
	release, err := l.Session.Claim(role, name)
	if err != nil {
		return nil, err
	}
	return func(context.Context) error {
		release()
		return nil
	}, nil
}

func (l *link) Watch(_ context.Context, role messaging.Role, name string, f func(bool)) (func(), error) {
	return l.Session.Watch(role, name, f)
}

func (l *link) Inspect(_ context.Context, queue string) (messaging.QueueInfo, error) {
	return l.Session.Inspect(queue)
}

func (l *link) Get(_ context.Context, queue string, in *driver.Inbound) (driver.Settler, error) {
	d, st, err := l.Session.Get(queue)
	if err != nil {
		return nil, err
	}
	decode(&d, in)
	return &stream{Stream: st}, nil
}

func (l *link) DeadLetters(_ context.Context, queue string, limit int) ([]messaging.DeadLetter, error) {
	list, err := l.Session.DeadLetters(queue, limit)
	return decodeDeadLetters(list), err
}

func (l *link) Purge(_ context.Context, queue string) (int, error) { return l.Session.Purge(queue) }

func (l *link) Unbind(_ context.Context, b messaging.Binding) error { return l.Session.Unbind(b) }

func (l *link) DeleteQueue(_ context.Context, queue string) error {
	return l.Session.DeleteQueue(queue)
}

func (l *link) DeleteExchange(_ context.Context, exchange string) error {
	return l.Session.DeleteExchange(exchange)
}

type stream struct {
	*broker.Stream
	attended bool
}

func (s *stream) Next(in *driver.Inbound) bool {
	if !s.attended {
		s.attended = true
		s.Attend()
	}
	d, ok := s.Stream.Next()
	if ok {
		decode(&d, in)
	}
	return ok
}

func (s *stream) Settle(settlement driver.Settlement) {
	if settlement.Outcome == driver.Ack {
		s.Ack(settlement.Tag)
	} else {
		s.Stream.Settle(settlement)
	}
}

func (s *stream) Cancel(context.Context) error {
	s.Stream.Cancel()
	return nil
}

func (s *stream) Close(context.Context) error {
	s.Stream.Close()
	return nil
}

func decode(d *broker.Delivery, in *driver.Inbound) {
	d.Record.Decode(in)
	in.Native, _ = copyNative(d.Native) // it is a copy already, so it can be copied
	in.Tag, in.Attempt, in.Redelivered, in.Remaining = d.Tag, d.Attempt, d.Redelivered, d.Remaining
}

func decodeDeadLetters(list []broker.DeadLetter) []messaging.DeadLetter {
	var decoded []messaging.DeadLetter
	for _, d := range list {
		letter := d.Decode()
		letter.Native, _ = copyNative(d.Native) // as in decode
		decoded = append(decoded, letter)
	}
	return decoded
}
