package conformance

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"testing"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/driver"
)

// An alteration changes a driver. Each function, if set, has a say in the
// method with its name.
type alteration struct {
	connected func(driver.LinkListener)
	send      func(ctx context.Context, l driver.Link, b *driver.Batch) error
	consume   func(src *driver.Source)
	remove    func(ctx context.Context, l driver.Link, src driver.Source) error
	claim     func(name string) string
	watch     func(f func(bool)) func(bool)
	// stream wraps each stream but those of replies.
	stream func(l driver.Link, s driver.Stream) driver.Stream
	// link wraps each link, last.
	link func(l fullLink) driver.Link
	// network wraps each connection's Network.
	network func(Network) Network
	lacks   driver.Feature
}

type fullLink interface {
	driver.Link
	driver.Admin
}

// apply returns h with a driver altered by a.
func (a alteration) apply(h Harness) Harness {
	dial := h.Dial
	h.Lacks |= a.lacks
	h.Dial = func(t testing.TB, cfg transport.Config) (driver.Connector, Network) {
		connector, network := dial(t, cfg)
		if a.network != nil {
			network = a.network(network)
		}
		return alteredConnector{connector, a}, network
	}
	return h
}

type alteredConnector struct {
	driver.Connector
	alteration
}

func (c alteredConnector) Info() driver.Info {
	info := c.Connector.Info()
	info.Lacks |= c.lacks
	return info
}

func (c alteredConnector) Connect(ctx context.Context, listener driver.LinkListener) (driver.Link, error) {
	l, err := c.Connector.Connect(ctx, listener)
	if err != nil {
		return nil, err
	}
	if c.connected != nil {
		c.connected(listener)
	}
	altered := alteredLink{l.(fullLink), c.alteration}
	if c.link != nil {
		return c.link(altered), nil
	}
	return altered, nil
}

type alteredLink struct {
	fullLink
	alteration
}

func (l alteredLink) Send(ctx context.Context, b *driver.Batch) error {
	if l.send == nil {
		return l.fullLink.Send(ctx, b)
	}
	return l.send(ctx, l.fullLink, b)
}

func (l alteredLink) Consume(ctx context.Context, src driver.Source, listener driver.StreamListener) (driver.Stream, error) {
	if l.consume != nil {
		l.consume(&src)
	}
	s, err := l.fullLink.Consume(ctx, src, listener)
	if err != nil || l.stream == nil || src.Kind == driver.Replies {
		return s, err
	}
	return l.stream(l.fullLink, s), nil
}

func (l alteredLink) Remove(ctx context.Context, src driver.Source) error {
	if l.remove == nil {
		return l.fullLink.Remove(ctx, src)
	}
	return l.remove(ctx, l.fullLink, src)
}

func (l alteredLink) Claim(ctx context.Context, role messaging.Role, name string) (func(context.Context) error, error) {
	if l.claim != nil {
		name = l.claim(name)
	}
	return l.fullLink.Claim(ctx, role, name)
}

func (l alteredLink) Watch(ctx context.Context, role messaging.Role, name string, f func(bool)) (func(), error) {
	if l.watch != nil {
		f = l.watch(f)
	}
	return l.fullLink.Watch(ctx, role, name, f)
}

// An alteredStream is a Stream with some methods replaced.
type alteredStream struct {
	driver.Stream
	next   func(*driver.Inbound) bool
	settle func(driver.Settlement)
	close  func(context.Context) error
}

// wrapping returns an alteration in which alter changes each stream's methods.
func wrapping(alter func(s *alteredStream, l driver.Link)) alteration {
	return alteration{stream: func(l driver.Link, s driver.Stream) driver.Stream {
		altered := &alteredStream{Stream: s, next: s.Next, settle: s.Settle, close: s.Close}
		alter(altered, l)
		return altered
	}}
}

func (s *alteredStream) Next(in *driver.Inbound) bool    { return s.next(in) }
func (s *alteredStream) Settle(st driver.Settlement)     { s.settle(st) }
func (s *alteredStream) Close(ctx context.Context) error { return s.close(ctx) }

// receiving returns an alteration in which change sees each delivery.
func receiving(change func(*driver.Inbound)) alteration {
	return wrapping(func(s *alteredStream, _ driver.Link) {
		s.next = func(in *driver.Inbound) bool {
			ok := s.Stream.Next(in)
			if ok {
				change(in)
			}
			return ok
		}
	})
}

// settlingAs returns an alteration in which change sees each settlement.
func settlingAs(change func(*driver.Settlement)) alteration {
	return wrapping(func(s *alteredStream, _ driver.Link) {
		s.settle = func(st driver.Settlement) {
			change(&st)
			s.Stream.Settle(st)
		}
	})
}

// sending returns an alteration in which change sees a copy of each message.
func sending(change func(*driver.Outbound)) alteration {
	return alteration{send: func(ctx context.Context, l driver.Link, b *driver.Batch) error {
		changed := cloneBatch(b)
		for i := range changed.Messages {
			change(&changed.Messages[i])
		}
		return l.Send(ctx, changed)
	}}
}

func cloneBatch(b *driver.Batch) *driver.Batch {
	clone := *b
	clone.Messages = slices.Clone(b.Messages)
	for i := range clone.Messages {
		m := &clone.Messages[i]
		m.Body, m.Headers = bytes.Clone(m.Body), maps.Clone(m.Headers)
	}
	return &clone
}
