package server

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/ferrymq/ferry/messaging"
)

const (
	defaultRealm = "default"
	everyRealm   = "*"
)

// rights are what a role may do.
type rights uint8

const (
	mayProduce rights = 1 << iota
	mayConsume
	mayAdminister
	allRights = mayProduce | mayConsume | mayAdminister
)

var roleRights = map[Role]rights{
	RoleProducer: mayProduce, RoleConsumer: mayConsume, RoleBoth: mayProduce | mayConsume,
	RoleManager: allRights, RoleAdmin: allRights,
}

// An identity is a role in a realm.
type identity struct {
	Realm string `json:"realm"`
	Role  Role   `json:"role"`
}

func (id identity) check() error {
	if roleRights[id.Role] == 0 {
		return fmt.Errorf("role %.40q is not one of producer, consumer, both, manager and admin", id.Role)
	}
	if id.isAdmin() {
		return nil
	}
	return checkRealmName(id.Realm)
}

func (id identity) isAdmin() bool { return id == identity{everyRealm, RoleAdmin} }

// credentials are what a client presents. Any may be empty.
type credentials struct{ Token, Realm, Role, Key string }

// A verdict is what credentials are good for.
type verdict struct {
	identity
	rights         rights
	allowAnonymous bool
	expires        time.Time // never if zero
}

// A refusal is an error with the status code that tyo-mq's replies carry.
type refusal struct {
	code    int
	message string
}

func refuse(code int, format string, args ...any) error {
	return &refusal{code, fmt.Sprintf(format, args...)}
}

func (r *refusal) Error() string { return r.message }

func (r *refusal) Unwrap() error {
	switch r.code {
	case http.StatusUnauthorized, http.StatusForbidden:
		return messaging.ErrUnauthorized
	case http.StatusBadRequest:
		return messaging.ErrInvalid
	}
	return nil
}

func statusOf(err error) int {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.code
	}
	return http.StatusInternalServerError
}

var errBadToken = refuse(http.StatusUnauthorized, "Invalid authentication token")

// A policy is the access rules at one moment. It is never changed.
type policy struct {
	enabled        bool
	allowAnonymous bool
	jwtSecret      string
	realms         map[string]Realm
	tokens         map[string]knownToken // by hash
	revoked        map[string]bool       // by hash
	adminTokens    []string              // which sign commands
	hasPublicRealm bool
}

// A knownToken is a token from the configuration or from an approval.
type knownToken struct {
	identity
	ClientID   string `json:"client_id,omitempty"`
	ClientName string `json:"client_name,omitempty"`
	configured bool
}

func hashOf(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

func sameSecret(a, b string) bool {
	return subtle.ConstantTimeCompare([]byte(hashOf(a)), []byte(hashOf(b))) == 1
}

// judge decides what c is good for, or returns a refusal.
func (p *policy) judge(c credentials) (v verdict, err error) {
	switch {
	case !p.enabled:
		v = verdict{identity: identity{cmp.Or(c.Realm, defaultRealm), RoleBoth}, rights: allRights, allowAnonymous: true}
		if err := v.check(); err != nil {
			return verdict{}, refuse(http.StatusBadRequest, "%v", err)
		}
		return v, nil
	case c.Token != "":
		v, err = p.judgeToken(c)
	default:
		v.identity, err = p.judgeKey(c)
	}
	if err != nil {
		return verdict{}, err
	}
	realm := p.realms[v.Realm]
	v.allowAnonymous = v.Realm == defaultRealm || realm.AllowAnonymous || p.allowAnonymous
	if v.rights = roleRights[v.Role]; isFalse(realm.Required) {
		v.rights = allRights
	}
	return v, nil
}

func (p *policy) judgeToken(c credentials) (verdict, error) {
	v, ok := p.identify(c.Token)
	if !ok {
		return verdict{}, errBadToken
	}
	if c.Realm != "" && c.Realm != v.Realm {
		if !v.isAdmin() {
			return verdict{}, refuse(http.StatusForbidden, "The token is for realm '%s', not '%.255s'", v.Realm, c.Realm)
		}
		v.Realm = c.Realm
	}
	if _, ok := p.realms[v.Realm]; !ok && !v.isAdmin() {
		return verdict{}, refuse(http.StatusUnauthorized, "Realm '%.255s' is not configured", v.Realm)
	}
	return v, nil
}

// identify finds whose a token is.
func (p *policy) identify(token string) (verdict, bool) {
	hash := hashOf(token)
	if p.revoked[hash] {
		return verdict{}, false
	}
	if known, ok := p.tokens[hash]; ok {
		return verdict{identity: known.identity}, true
	}
	return p.verifyJWT(token)
}

type claims struct {
	jwt.RegisteredClaims
	identity
}

// verifyJWT accepts one spelling of each token, since revocation goes by its
// hash: base64 would otherwise skip line breaks and spare bits.
func (p *policy) verifyJWT(token string) (verdict, bool) {
	var c claims
	_, err := jwt.ParseWithClaims(token, &c, func(*jwt.Token) (any, error) {
		var secrets jwt.VerificationKeySet
		if key := p.realms[c.Realm].ManagerKey; key != "" && c.Role != RoleAdmin {
			secrets.Keys = append(secrets.Keys, []byte(key))
		}
		if p.jwtSecret != "" {
			secrets.Keys = append(secrets.Keys, []byte(p.jwtSecret))
		}
		return secrets, nil
	}, jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Name}), jwt.WithStrictDecoding())
	v := verdict{identity: identity{c.Realm, cmp.Or(c.Role, RoleBoth)}}
	if c.ExpiresAt != nil {
		v.expires = c.ExpiresAt.Time
	}
	return v, err == nil && v.check() == nil && !strings.ContainsAny(token, "\r\n")
}

// judgeKey admits a client that has no token. A realm that does not exist
// answers as one whose key is wrong.
func (p *policy) judgeKey(c credentials) (identity, error) {
	id := identity{cmp.Or(c.Realm, defaultRealm), cmp.Or(Role(c.Role), RoleBoth)}
	if id.Role == RoleManager || id.Role == RoleAdmin {
		return identity{}, refuse(http.StatusUnauthorized, "Manager role requires manual authorization")
	}
	if err := id.check(); err != nil {
		return identity{}, refuse(http.StatusUnauthorized, "%v", err)
	}
	realm := p.realms[id.Realm]
	hasKey := isFalse(realm.RequireKey) || realm.Key != "" && sameSecret(c.Key, realm.Key)
	switch {
	case isFalse(realm.Required):
	case c.Role == "" && c.Key == "":
		return identity{}, refuse(http.StatusUnauthorized, "Authentication required: send a token, or a role and the realm's key")
	case !hasKey && (id.Role != RoleProducer || realm.Key != "" && isFalse(realm.RequireAcceptance)):
		return identity{}, refuse(http.StatusUnauthorized, "Realm '%s' requires a valid pre-shared key", id.Realm)
	case id.Role != RoleConsumer && !isFalse(realm.RequireAcceptance):
		return identity{}, refuse(http.StatusForbidden, "Producer must be accepted into realm '%s'", id.Realm)
	}
	return id, nil
}

// isJWT reports whether token is spelled as a JWT, whoever signed it.
func isJWT(token string) bool {
	_, _, err := jwt.NewParser().ParseUnverified(token, jwt.MapClaims{})
	return err == nil && !strings.ContainsAny(token, " \r\n")
}
