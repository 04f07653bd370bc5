package conformance

import (
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// Each function here wraps a case that needs a feature. On a transport that
// lacks it, the case checks the refusal instead.

func withExchanges(check func(*scene)) func(*scene) {
	return func(s *scene) {
		if s.h.Lacks&driver.Exchanges == 0 {
			check(s)
			return
		}
		c, name := s.connect(), s.name("x")
		exchange := topology{Exchanges: []messaging.Exchange{{Name: name}}}
		binding := topology{Bindings: []messaging.Binding{{Exchange: name, Queue: s.name("q")}}}
		s.unsupported("exchange",
			c.try(onExchange(name, "key", "a")),
			c.admin.Declare(s.ctx, exchange),
			c.admin.Declare(s.ctx, binding),
			c.admin.Unbind(s.ctx, binding.Bindings[0]),
			c.admin.DeleteExchange(s.ctx, name),
			errOf(c.conn.Publisher(s.ctx, pubConfig{Topology: exchange})),
			c.trySubscribe(subConfig{Queue: s.queue("q"), Topology: exchange}))
	}
}

func withMandatory(check func(*scene)) func(*scene) {
	return func(s *scene) {
		if s.h.Lacks&driver.Mandatory == 0 {
			check(s)
			return
		}
		s.unsupported("mandatory", errOf(s.connect().conn.Publisher(s.ctx, pubConfig{Mandatory: true})))
	}
}

func withNative(check func(*scene)) func(*scene) {
	return func(s *scene) {
		if s.h.Lacks&driver.Native == 0 {
			check(s)
			return
		}
		s.unsupported("native", s.connect().try(message{Topic: s.topic("a"), Native: struct{}{}}))
	}
}

func withAdmin(check func(*scene)) func(*scene) {
	return func(s *scene) {
		if !s.h.LacksAdmin {
			check(s)
			return
		}
		admin, queue := s.connect().admin, s.name("q")
		s.unsupported("admin",
			errOf(admin.Inspect(s.ctx, queue)),
			errOf(admin.Get(s.ctx, queue)),
			errOf(admin.DeadLetters(s.ctx, queue, 0)),
			errOf(admin.Replay(s.ctx, queue)),
			errOf(admin.Discard(s.ctx, queue)),
			errOf(admin.Purge(s.ctx, queue)),
			admin.DeleteQueue(s.ctx, queue))
	}
}

// unsupported checks the errors of calls that asked for a lacking feature.
func (s *scene) unsupported(feature string, errs ...error) {
	s.t.Helper()
	s.promise = refusing
	for _, err := range errs {
		s.fails("asking for the lacking feature "+feature, err, messaging.ErrUnsupported)
		s.mentions("the refusal", err.Error(), feature)
	}
}
