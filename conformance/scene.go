package conformance

import "testing"

type scene struct {
	t testing.TB
	h Harness
	p promise
}

func newScene(t testing.TB, h Harness, p promise) *scene { return &scene{t, h, p} }

func (s *scene) strike() {}

var publishCases = []testCase{
	{confirmed, "OpenGivesAHealthyConnection", func(s *scene) {
		connector, _ := s.h.Dial(s.t, s.h.Config)
		conn, err := s.h.Config.OpenConnector(s.t.Context(), connector)
		if err != nil {
			s.t.Fatalf("%v is broken: %v", s.p, err)
		}
		if err := conn.Health(); err != nil {
			s.t.Errorf("%v is broken: %v", s.p, err)
		}
		if err := conn.Close(s.t.Context()); err != nil {
			s.t.Errorf("%v is broken: %v", s.p, err)
		}
	}},
}
